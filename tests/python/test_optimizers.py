"""Each parameter gets its own optimizer state, or the load is refused."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import shardwright as sw
from harness import assert_same_tensors
from torch_names import add_pre_hook

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore::FutureWarning")
WIDTHS = {"q": 4, "k": 4, "wide": 6}


def build(order, by_layer=False):
    model = nn.ModuleDict({name: nn.Linear(4, WIDTHS[name]) for name in order.split()})
    groups = [{"params": model[name].parameters(), "lr": ord(name[0]) / 1e4} for name in model]
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(groups if by_layer else model.parameters()),
    }


def trained(state):
    for parameter in state["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    state["optimizer"].step()
    return state


def moments(state):
    """With each parameter's rate, sorted by name."""
    rates = {p: group["lr"] for group in state["optimizer"].param_groups for p in group["params"]}
    return {
        f"{name}:{key}": torch.as_tensor(value)
        for name, p in sorted(state["model"].named_parameters())
        for key, value in sorted({**state["optimizer"].state.get(p, {}), "lr": rates[p]}.items())
    }


def state_dicts(state):
    return {key: part.state_dict() for key, part in state.items()}


BY_POSITION = {
    "torch.save": lambda state, path: torch.save(state_dicts(state), path),
    "dcp.save": lambda state, path: dcp.save(state_dicts(state), checkpoint_id=path),
    "sw.save": lambda state, path: sw.save(state_dicts(state), path),
}


@pytest.mark.parametrize("save", BY_POSITION.values(), ids=BY_POSITION)
@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("keys", [("model", "optimizer"), ("optimizer",)])
def test_positions_when_layers_come_in_another_order(tmp_path, save, by_layer, keys):
    def load(order, path):
        target = build(order, by_layer)
        report = sw.load({key: target[key] for key in keys}, path)
        assert not [warning for warning in report.warnings if "position" in warning]
        return moments(target)

    save(alike := trained(build("q k", by_layer)), tmp_path / "alike")
    assert_same_tensors(load("q k", tmp_path / "alike"), moments(alike))
    with pytest.raises(sw.MismatchError, match="another order"):
        load("k q", tmp_path / "alike")
    save(unlike := trained(build("q wide", by_layer)), tmp_path / "unlike")
    assert_same_tensors(load("wide q", tmp_path / "unlike"), moments(unlike))


def test_positions_that_the_user_has_put_right(tmp_path):
    torch.save(state_dicts(source := trained(build("q k"))), tmp_path / "a")
    target = build("k q")
    with pytest.raises(sw.MismatchError, match="another order"):
        sw.load(state_dicts(target), tmp_path / "a")
    parameters = [*target["model"].q.parameters(), *target["model"].k.parameters()]
    sw.load(target := target | {"optimizer": torch.optim.AdamW(parameters)}, tmp_path / "a")
    assert_same_tensors(moments(target), moments(source))


def test_the_order_is_that_of_the_optimizers_own_model(tmp_path):
    source, target = trained(build("q k")), build("k q")
    torch.save(state_dicts({"ema": source["model"], **source}), tmp_path / "a")
    target["model"]["q"] = checkpoint_wrapper(target["model"].q)
    other = build("q k")["model"]
    target = {"ema": other, **target, "model": nn.DataParallel(target["model"])}
    with pytest.raises(sw.MismatchError, match="another order"):
        sw.load(target, tmp_path / "a")


def test_sorted_keys_are_not_taken_for_another_order(tmp_path):
    saved = state_dicts(source := trained(build("q k")))
    torch.save(saved | {"model": dict(sorted(saved["model"].items()))}, tmp_path / "a")
    sw.load(target := build("q k"), tmp_path / "a")
    assert_same_tensors(moments(target), moments(source))


@pytest.mark.parametrize("order", ["q k", "k q"])
def test_an_optimizer_without_its_model_goes_by_the_saved_names(tmp_path, order):
    sw.save(source := trained(build("q k")), tmp_path / "a")
    target = build(order)
    assert sw.load({"optimizer": target["optimizer"]}, tmp_path / "a").warnings == []
    assert_same_tensors(moments(target), moments(source))


def test_parameters_that_nothing_names_are_refused_if_they_could_be_swapped(tmp_path):
    sw.save(source := trained(build("q k")), tmp_path / "a")
    loose = torch.optim.AdamW([nn.Parameter(p.detach()) for p in source["model"].parameters()])
    for optimizer in (loose, loose.state_dict()):
        with pytest.raises(sw.MismatchError, match="put their model into the target"):
            sw.load({"optimizer": optimizer}, tmp_path / "a")
    with pytest.raises(sw.MismatchError, match="another order"):
        sw.load(state_dicts(build("k q")), tmp_path / "a")
    sw.load(dicts := state_dicts(target := build("q k")), tmp_path / "a")
    target["optimizer"].load_state_dict(dicts["optimizer"])
    assert_same_tensors(moments(target), moments(source))


def save_flat(state, path, **more):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    flat = get_optimizer_state_dict(state["model"], state["optimizer"], options=options)
    dcp.save({"model": state["model"].state_dict(), "optimizer": flat, **more}, checkpoint_id=path)


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("policy", [None, {"keep": ["*.param_groups"]}, {"missing": "ignore"}])
def test_flattened_state(tmp_path, by_layer, policy):
    save_flat(source := trained(build("q k wide", by_layer)), tmp_path)
    for target in (build("k wide q", by_layer), trained(build("q k wide", by_layer))):
        report = sw.load(target, tmp_path, policy)
        assert_same_tensors(moments(target), moments(source))
        assert (report.unused, report.warnings) == ([], [])


def test_flattened_state_is_refused_where_a_rule_leaves_it_behind(tmp_path):
    def swap(top):
        renames = [{"from": f"{top}.{a}.*", "to": f"{top}.{b}.*"} for a, b in ("qk", "kq")]
        return {"rules": [{"rename": renames}]}

    save_flat(source := trained(build("q k")), tmp_path)
    with pytest.raises(sw.MismatchError, match="flattened optimizer state"):
        sw.load(build("q k"), tmp_path, swap("model"))
    sw.load(target := build("q k"), tmp_path, swap("*"))
    assert moments(target)["q.bias:exp_avg"].equal(moments(source)["k.bias:exp_avg"])


def test_no_policy_leaves_an_optimizer_empty_beside_its_state(tmp_path):
    source = trained(build("q k"))
    sw.save(source | {"model": nn.DataParallel(source["model"])}, tmp_path / "a")
    without_groups = {"rules": [{"drop": "*.param_groups.*"}], "keep": ["*.param_groups"]}
    sw.load(target := build("k q"), tmp_path / "a", without_groups)
    assert_same_tensors(moments(target), moments(source))

    target["model"] = nn.ModuleDict({"net": target["model"]})
    with pytest.raises(sw.MismatchError, match="none of its saved state"):
        sw.load(target, tmp_path / "a", {"missing": "ignore", "unexpected": "ignore"})


@pytest.mark.parametrize("positions", [[1], [0, 1, 2, 3]])
def test_no_policy_allows_half_a_state(tmp_path, positions):
    saved = state_dicts(trained(build("q k")))
    for position in positions:
        del saved["optimizer"]["state"][position]["step"]
    torch.save(saved, tmp_path / "a")
    with pytest.raises(sw.MismatchError, match=r"q\.bias\.step"):
        sw.load(build("q k"), tmp_path / "a", {"missing": "ignore"})


@pytest.mark.parametrize("save", [sw.save, save_flat, BY_POSITION["torch.save"]])
def test_state_follows_a_modules_own_renaming_hook(tmp_path, save):
    def normed(weight_norm, wrap):
        model = wrap(nn.Sequential(*(weight_norm(nn.Linear(4, 4)) for _ in range(2))))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    save(source := trained(normed(nn.utils.weight_norm, lambda model: model)), tmp_path / "a")
    sw.load(
        target := normed(nn.utils.parametrizations.weight_norm, nn.DataParallel), tmp_path / "a"
    )
    for old, new in zip(source["model"].parameters(), target["model"].parameters(), strict=True):
        assert new.equal(old)
        assert_same_tensors(target["optimizer"].state[new], source["optimizer"].state[old])


def test_a_hook_that_swaps_parameters_is_refused(tmp_path):
    def swap(module, state, *_):
        state["q.bias"], state["k.bias"] = state["k.bias"], state["q.bias"]

    sw.save(trained(build("q k")), tmp_path / "a")
    target = build("q k")
    add_pre_hook(target["model"], swap)
    with pytest.raises(sw.MismatchError, match="cannot follow"):
        sw.load(target, tmp_path / "a")
