"""After a load that succeeds, every tensor that the target declared holds the file's value, or is
listed as kept or missing by the user's own policy. SHARDWRIGHT_LOADS says how many loads to try."""

import os
import random
from collections import Counter
from fnmatch import fnmatchcase

import torch

import shardwright as sw
from random_targets import Builder, bare, leaves, plain_tree

LOADS = int(os.environ.get("SHARDWRIGHT_LOADS", "400"))
FORMATS = ["by torch.save", "hdf5", "torch", "dcp", "safetensors"]
FAULTS = ["missing", "extra", "renamed", "reshaped", "reordered", "widened", "branch renamed"]


def spoil(tree, fault, rng):
    """Changes the tree around one tensor, and returns that tensor's name."""
    name, parent, key = rng.choice(
        [leaf for leaf in leaves(tree) if isinstance(leaf[1], dict)] or [(None,) * 3]
    )
    if name is None:
        return None
    if fault == "missing":
        del parent[key]
    elif fault == "extra":
        parent[f"{key}_extra"] = torch.randn(2)
    elif fault == "renamed":
        parent[f"{key}_old"] = parent.pop(key)
    elif fault == "reshaped":
        parent[key] = torch.randn(7).to(parent[key].dtype)
    elif fault == "widened" and parent[key].is_floating_point():
        parent[key] = parent[key].double()
    elif fault == "reordered":
        # The order of a model's keys is what tells an optimizer's positions, so models keep theirs.
        for shuffled in [tree] + ([] if ".model." in name else [parent]):
            shuffled.update(
                [(k, shuffled.pop(k)) for k in rng.sample(list(shuffled), len(shuffled))]
            )
    elif fault == "branch renamed":
        top = rng.choice(list(tree))
        tree[f"{top}_old"] = tree.pop(top)
    return name


def random_policy(names, rng):
    policy = {}
    for setting in ("missing", "unexpected"):
        if rng.random() < 0.5:
            policy[setting] = rng.choice(["ignore", "ignore", "warn", ["*.bias", "*_extra"]])
    if rng.random() < 0.25:
        policy["keep"] = [rng.choice(["*.bias", f"*{rng.choice(names)[-3:]}"])]
    return policy


def allows(policy, setting, name):
    allowed = policy.get(setting, [])
    return isinstance(allowed, str) or any(fnmatchcase(name, pattern) for pattern in allowed)


def is_listed(name, listed):
    return any(f"{name}.".startswith(f"{bare(entry)}.") for entry in listed)


def declared(built):
    """The target's tensors by name. An optimizer's go under its parameters' names."""
    found = {name: get() for name, get in built.tensors.items()}
    for name, (optimizer, parameters) in built.optimizers.items():
        for key, parameter in parameters.items():
            for part, tensor in optimizer.state.get(parameter, {}).items():
                found[f"{name}.state.{key}.{part}"] = tensor
    return {name: tensor.detach().clone() for name, tensor in found.items() if tensor is not None}


def stored(tree, source):
    """The file's tensors by the same names."""
    found = {name: parent[key] for name, parent, key in leaves(tree)}
    for name, (_, parameters) in source.optimizers.items():
        for position, key in enumerate(parameters):
            start = f"{name}.state.{position}."
            for old in [old for old in found if old.startswith(start)]:
                found[f"{name}.state.{key}.{old.removeprefix(start)}"] = found.pop(old)
    return found


def parameter_orders(built):
    return {name: list(parameters) for name, (_, parameters) in built.optimizers.items()}


def same(tensor, other):
    return other is not None and torch.equal(tensor, other.to(tensor.dtype))


def faults_of_success(names, before, after, saved, policy, report):
    for name in names:
        was_kept, was_missing = is_listed(name, report.kept), is_listed(name, report.missing)
        is_as_before = same(after[name], before.get(name)) if name in after else name not in before
        if was_kept and "keep" not in policy:
            yield f"{name} is listed as kept, which the policy does not ask for"
        elif was_missing and not allows(policy, "missing", name):
            yield f"{name} is listed as missing, which the policy does not allow"
        elif was_kept or was_missing:
            if not is_as_before and ".optimizer." not in name:
                yield f"{name} is listed as left alone, but has changed"
        elif name.endswith(".num_batches_tracked") and name not in saved:
            # BatchNorm's own loader keeps its counter if a file without versions lacks it.
            if not is_as_before:
                yield f"{name} is not in the file, but has changed"
        elif name not in after:
            if name in saved or name in before:
                yield f"{name} is not in the target any more, and is not listed"
        elif not same(after[name], saved.get(name)):
            yield f"{name} does not hold the file's value, and is not listed"


def must_succeed(faults, policy):
    def is_excused(fault, name):
        if fault in ("reordered", "widened") or name is None:
            return True
        needs = {
            "missing": ["missing"],
            "extra": ["unexpected"],
            "renamed": ["missing", "unexpected"],
        }
        # A model's keys and an optimizer's positions vouch for each other.
        is_trained = ".optimizer." in name or ".model." in name
        return (
            fault in needs
            and not is_trained
            and all(isinstance(policy.get(s), str) for s in needs[fault])
        )

    return all(is_excused(*fault) for fault in faults)


def try_load(seed, folder):
    """Returns how the load ended, and what was wrong with that."""
    rng = random.Random(seed)
    source, target = Builder(seed, 0, True).built, Builder(seed, 1, False).built
    by_name = rng.random() < 0.5
    tree = plain_tree(source.state, by_name)
    # Positions may not tell apart parameters of one shape whose order has changed.
    can_pair = by_name or parameter_orders(source) == parameter_orders(target)
    names = list(declared(source))
    faults = [(f, spoil(tree, f, rng)) for f in rng.sample(FAULTS, rng.choice([0, 1, 1, 2]))]
    policy, format = random_policy(names, rng), rng.choice(FORMATS)
    path = folder / str(seed)
    if format == "by torch.save" or not list(leaves(tree)):
        torch.save(tree, path)
    else:
        sw.save(tree, path, format, sync=False)

    before = declared(target)
    try:
        report = sw.load(target.state, path, policy)
    except sw.MismatchError as error:
        ending, after = "refused", declared(target)
        wrong = [f"refused: {error}"] if can_pair and must_succeed(faults, policy) else []
        is_untouched = after.keys() == before.keys() and all(
            same(after[n], before[n]) for n in after
        )
        if not is_untouched and not (target.has_own_code and "partly overwritten" in str(error)):
            wrong.append(f"the target has changed, although the load was refused: {error}")
    except Exception as error:
        ending, wrong = "refused", [f"raised {error!r}"]
    else:
        ending = "loaded despite faults" if faults else "loaded"
        after, saved = declared(target), stored(tree, source)
        wrong = list(faults_of_success(names, before, after, saved, policy, report))
    return ending, [f"seed {seed}, {format}, {faults}, {policy}: {text}" for text in wrong[:1]]


def test_a_load_that_succeeds_has_filled_every_declared_tensor(tmp_path):
    results = [try_load(seed, tmp_path) for seed in range(LOADS)]
    wrong = [text for _, texts in results for text in texts]
    assert not wrong, f"{len(wrong)} of {LOADS} loads:\n" + "\n".join(wrong[:20])
    endings = Counter(ending for ending, _ in results)
    assert len(endings) == 3
    assert min(endings.values()) > LOADS / 10
