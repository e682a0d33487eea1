"""A model's own code finds, at every point of a load, the values that PyTorch would show it."""

import copy
import io
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors
from torch_names import add_pre_hook


def directly(module):
    return lambda: module.weight.detach().clone()


def through_numpy(module):
    view = module.weight.detach().numpy()
    return lambda: torch.from_numpy(view * 1)


def on_a_thread(module):
    def look():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(directly(module)).result()

    return look


def in_a_copy(module):
    return lambda: copy.deepcopy(module).weight.detach()


def post_hook(look):
    module = nn.Linear(2, 2)
    module.register_load_state_dict_post_hook(lambda *_: look())
    return module


def pre_hook(look):
    module = nn.Linear(2, 2)
    add_pre_hook(module, lambda *_: look())
    return module


def around(method):
    def build(look):
        def override(self, *args, **kwargs):
            look()
            result = getattr(nn.Linear, method)(self, *args, **kwargs)
            look()
            return result

        return type("Overriding", (nn.Linear,), {method: override})(2, 2)

    return build


def extra_state(look):
    methods = {"get_extra_state": lambda _: 1, "set_extra_state": lambda *_: look()}
    return type("WithExtraState", (nn.Linear,), methods)(2, 2)


def patched_instance(look):
    module = nn.Linear(2, 2)
    module._load_from_state_dict = partial(
        lambda self, *args: (nn.Linear._load_from_state_dict(self, *args), look()), module
    )
    return module


PLACES = {
    "post-hook": post_hook,
    "pre-hook": pre_hook,
    "_load_from_state_dict": around("_load_from_state_dict"),
    "load_state_dict": around("load_state_dict"),
    "set_extra_state": extra_state,
    "instance": patched_instance,
}
ARRANGEMENTS = {
    "siblings": lambda *modules: {"model": nn.Sequential(*modules)},
    "cousins": lambda *modules: {"model": nn.Sequential(*map(nn.Sequential, modules))},
    "models": lambda *modules: dict(zip("abc", modules, strict=True)),
    "wrapped": lambda *modules: {"model": nn.DataParallel(nn.Sequential(*modules))},
}


def load_as_pytorch(state, path):
    for key, saved in torch.load(path).items():
        state[key].load_state_dict(saved)


def save_as_pytorch(state, path):
    torch.save({key: module.state_dict() for key, module in state.items()}, path)


def assert_same_models(ours, theirs):
    assert_same_tensors(*(dict(nn.ModuleDict(s).named_parameters()) for s in (ours, theirs)))


@pytest.mark.parametrize("way", [directly, through_numpy, on_a_thread, in_a_copy])
@pytest.mark.parametrize("place", PLACES)
def test_own_code_sees_what_it_would_under_pytorch(tmp_path, place, way):
    def build(seed, arrange):
        torch.manual_seed(seed)
        seen, looks = [], []
        middle = PLACES[place](lambda: seen.extend(look().tolist() for look in looks))
        modules = nn.Linear(2, 2), middle, nn.Linear(2, 2)
        looks.extend(map(way, modules))
        return arrange(*modules), seen

    for name, arrange in ARRANGEMENTS.items():
        save_as_pytorch(build(0, arrange)[0], tmp_path / "a.pt")
        (ours, seen), (theirs, expected) = build(1, arrange), build(1, arrange)
        sw.load(ours, tmp_path / "a.pt")
        load_as_pytorch(theirs, tmp_path / "a.pt")
        assert seen == expected, name
        assert seen or (place == "load_state_dict" and name != "models")
        assert_same_models(ours, theirs)


def test_a_wrappers_hooks_see_earlier_models_and_loose_tensors(tmp_path):
    def build():
        head = nn.DataParallel(nn.Linear(2, 2))
        return {"scale": torch.randn(2), "body": nn.Linear(2, 2), "head": head}

    source, target, seen = build(), build(), []
    looks = [target["scale"].numpy().tolist, through_numpy(target["body"])]
    add_pre_hook(target["head"], lambda *_: seen.extend(f() for f in looks))
    own = through_numpy(target["head"].module)
    target["head"].register_load_state_dict_post_hook(lambda *_: seen.append(own()))
    sw.save(source, tmp_path / "a")
    sw.load(target, tmp_path / "a")
    assert seen[0] == source["scale"].tolist()
    assert_bit_equal(seen[1], source["body"].weight)
    assert_bit_equal(seen[2], source["head"].module.weight)


class DrivesItsChildren(nn.Sequential):
    def load_state_dict(self, state):
        for name, child in self.named_children():
            child._load_from_state_dict(state, f"{name}.", {}, False, [], [], [])
            child.seen = on_a_thread(child)()


def test_an_override_may_drive_its_children_itself(tmp_path):
    source, target = (DrivesItsChildren(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    sw.save(source, tmp_path / "a")
    sw.load(target, tmp_path / "a")
    for saved, loaded in zip(source, target, strict=True):
        assert_bit_equal(loaded.seen, saved.weight)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_copies_made_in_a_hook_are_ordinary_modules(tmp_path, device):
    source, copies = nn.Sequential(nn.Linear(2, 2)), []
    with torch.device(device):
        target = nn.Sequential(nn.Linear(2, 2))

    def keep_copies(module, _):
        torch.save(module[0], pickled := io.BytesIO())
        pickled.seek(0)
        copies.extend([copy.deepcopy(module[0]), torch.load(pickled, weights_only=False)])

    target.register_load_state_dict_post_hook(keep_copies)
    sw.save(source, tmp_path / "a")
    sw.load(target, tmp_path / "a")
    assert len(copies) == 2
    for module in (*copies, target[0]):
        assert_same_tensors(module.state_dict(), source[0].state_dict())
        for hooks in (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks):
            assert (type(hooks), len(hooks)) == (type(source._load_state_dict_pre_hooks), 0)


def renews_average(model):
    def renew(module, _):
        module[1].load_state_dict(module[0].state_dict())

    model.register_load_state_dict_post_hook(renew)


def renews_average_in_an_override(model):
    def load_state_dict(self, state, strict=True):
        result = nn.Sequential.load_state_dict(self, state, strict)
        self[1].load_state_dict(self[0].state_dict())
        return result

    model.__class__ = type("Averaged", (nn.Sequential,), {"load_state_dict": load_state_dict})


def writes_to_a_later_module(model):
    model[0].register_load_state_dict_post_hook(
        lambda m, _: model[1].load_state_dict(m.state_dict()) and None
    )


def doubles(module, _):
    module.weight.detach().numpy()[:] *= 2


def changes_a_weight(model):
    model[0].register_load_state_dict_post_hook(doubles)


def changes_a_weight_that_is_tied_to_a_later_one(model):
    model[1].weight = model[0].weight
    changes_a_weight(model)


def changes_its_dtype(model):
    model[0].register_load_state_dict_post_hook(lambda m, _: m.half() and None)


@pytest.mark.parametrize(
    "add_code",
    [
        renews_average,
        renews_average_in_an_override,
        writes_to_a_later_module,
        changes_a_weight,
        changes_a_weight_that_is_tied_to_a_later_one,
        changes_its_dtype,
    ],
)
def test_what_own_code_writes_ends_as_under_pytorch(tmp_path, add_code):
    source, ours, theirs = (
        {"m": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))} for _ in range(3)
    )
    for state in (source, ours, theirs):
        add_code(state["m"])
    save_as_pytorch(source, tmp_path / "a.pt")
    sw.load(ours, tmp_path / "a.pt")
    load_as_pytorch(theirs, tmp_path / "a.pt")
    assert_same_models(ours, theirs)


OLD_NAMES = {"kernel": "weight"}


def renames(module, state, prefix, *_):
    for old, new in OLD_NAMES.items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)


def excuses(module, keys):
    keys.missing_keys[:] = [key for key in keys.missing_keys if not re.search("mask$", key)]


class Renaming(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        renames(None, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        self.extra = state


class Unprefixing(nn.Sequential):
    def load_state_dict(self, state, **options):
        return super().load_state_dict(
            {k.removeprefix("net."): v for k, v in state.items()}, **options
        )


def test_code_that_only_handles_names_keeps_a_mismatch_harmless(tmp_path):
    source, target = (
        Unprefixing(nn.Linear(2, 2), nn.BatchNorm1d(2), Renaming(2, 2), nn.Linear(2, 2))
        for _ in range(2)
    )
    for module in target.modules():
        add_pre_hook(module, renames)
        module.register_load_state_dict_post_hook(excuses)
    state = {key.replace("weight", "kernel"): value for key, value in source.state_dict().items()}
    torch.save(state | {"3.other": torch.ones(1)}, tmp_path / "a.pt")
    before = copy.deepcopy(target)
    with pytest.raises(sw.MismatchError, match=r"3\.other") as caught:
        sw.load(target, tmp_path / "a.pt")
    assert "overwritten" not in str(caught.value)
    assert_same_models({"m": target}, {"m": before})
    sw.load(target, tmp_path / "a.pt", {"unexpected": ["3.other"]})
    assert_same_models({"m": target}, {"m": source})


def caching():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "cache", on_a_thread(m[0])()))
    return model


def test_a_failure_after_a_hook_says_what_it_left(tmp_path):
    target = caching()
    before = copy.deepcopy(target.state_dict())
    torch.save(caching().state_dict() | {"1.bias": torch.ones(3)}, tmp_path / "shape.pt")
    with pytest.raises(sw.MismatchError, match=r"1\.bias") as caught:
        sw.load(target, tmp_path / "shape.pt")
    assert "overwritten" not in str(caught.value)
    assert_same_tensors(target.state_dict(), before)
    torch.save(caching().state_dict() | {"other": torch.ones(3)}, tmp_path / "name.pt")
    with pytest.raises(sw.MismatchError, match=r"(?s)other.*partly overwritten"):
        sw.load(target, tmp_path / "name.pt")


def test_keeping_one_name_of_a_tie_keeps_it_from_hooks_too(tmp_path):
    def build():
        body, head = caching(), nn.Linear(2, 2)
        head.weight = body[0].weight
        return {"body": body, "head": head}

    sw.save(build(), tmp_path / "a")
    target, policy = build(), {"keep": ["head.weight"]}
    kept = target["head"].weight.clone()
    assert sorted(sw.load(target, tmp_path / "a", policy).kept) == ["body.0.weight", "head.weight"]
    assert_bit_equal(target["head"].weight, kept)
    assert_bit_equal(target["body"].cache, kept)
    with torch.device("meta"):
        target = build()
    with pytest.raises(sw.MismatchError, match="without data"):
        sw.load(target, tmp_path / "a", policy)


def test_a_hook_sees_a_resized_tensor(tmp_path):
    source, target = caching(), caching()
    source[0].weight = nn.Parameter(torch.randn(5, 2))
    sw.save(source, tmp_path / "a")
    report = sw.load(target, tmp_path / "a", {"resize": ["0.weight"]})
    assert report.resized == [("0.weight", (2, 2), (5, 2))]
    assert_bit_equal(target.cache, source[0].weight)


def test_a_hook_runs_again_when_a_damaged_step_is_passed_over(tmp_path):
    older, newer, target = caching(), caching(), caching()
    checkpoints = sw.Checkpointer(tmp_path)
    checkpoints.save(1, older)
    checkpoints.save(2, newer)
    data = next(path for path in (tmp_path / "step_2").iterdir() if path.name != "index.h5")
    weight = newer[1].weight.detach().numpy().tobytes()
    data.write_bytes(data.read_bytes().replace(weight, weight[::-1]))
    assert checkpoints.resume(target) == 1
    assert_same_tensors(target.state_dict(), older.state_dict())
    assert_bit_equal(target.cache, older[0].weight)
