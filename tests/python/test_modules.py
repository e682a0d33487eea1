"""Modules with their own hooks and overrides, and their optimizers, in one process."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors
from torch_names import add_pre_hook


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12.0).view(3, 4).to(model[0].weight.dtype)).square().sum().backward()
    optimizer.step()


@pytest.fixture
def saved(tmp_path):
    def save(state):
        torch.save(state, tmp_path / "saved.pt")
        return tmp_path / "saved.pt"

    return save


WRAPPERS = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "stacked": lambda model: torch.compile(nn.DataParallel(model)),
}


@pytest.mark.parametrize("in_file", WRAPPERS)
@pytest.mark.parametrize("in_target", WRAPPERS)
def test_wrappers_on_either_side(saved, in_file, in_target):
    source, target = network(), network()
    report = sw.load(WRAPPERS[in_target](target), saved(WRAPPERS[in_file](source).state_dict()))
    assert_same_tensors(target.state_dict(), source.state_dict())
    assert len(report.through_wrappers) == (0 if in_file == in_target else 9)


def test_a_mismatch_changes_nothing(saved):
    state = network().state_dict()
    state["2.weight"] = torch.ones(5, 4)
    state["extra"] = state.pop("2.bias")
    target = network()
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(sw.MismatchError) as caught:
        sw.load(target, saved(state))
    for word in ("2.weight", "[5, 4]", "extra", "2.bias"):
        assert word in str(caught.value)
    assert_same_tensors(target.state_dict(), before)
    assert not any(module._load_state_dict_pre_hooks for module in target.modules())


def test_the_policy_allows_and_keeps(saved):
    state = network().state_dict()
    state["extra"] = state.pop("2.bias")
    target = network()
    kept = target[0].weight.clone()
    policy = {"missing": ["2.bias"], "unexpected": "ignore", "keep": ["0.weight"]}
    report = sw.load(target, saved(state), policy)
    assert (report.missing, report.unexpected, report.kept) == (["2.bias"], ["extra"], ["0.weight"])
    assert_bit_equal(target[0].weight, kept)
    assert_bit_equal(target[2].weight, state["2.weight"])


def test_a_hook_that_renames_reads_nothing(saved):
    source, target, seen = nn.Linear(4, 4), nn.Linear(4, 4), []

    def rename(module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "kernel")
        seen.append(
            (module, state[prefix + "weight"].shape, state[prefix + "weight"].source.tensor)
        )

    add_pre_hook(target, rename)
    target._register_load_state_dict_pre_hook(lambda state, prefix, *_: seen.append(prefix))
    sw.load(nn.DataParallel(target), saved({"kernel": source.weight, "bias": source.bias}))
    assert_same_tensors(target.state_dict(), source.state_dict())
    assert seen == [(target, (4, 4), None), ""]


def test_hooks_that_compute_do_as_under_pytorch(saved):
    def old_spectral_norm():
        state = nn.utils.spectral_norm(nn.Linear(4, 4)).state_dict()
        state["weight"] = state["weight_orig"] / 2
        del state["weight_v"], state._metadata
        return state

    with pytest.warns(FutureWarning):
        old_weight_norm = nn.utils.weight_norm(nn.Linear(4, 4)).state_dict()
    old_batch_norm = dict(network().state_dict())
    del old_batch_norm["1.num_batches_tracked"]
    for state, build in (
        (old_spectral_norm(), lambda: nn.utils.spectral_norm(nn.Linear(4, 4))),
        (old_weight_norm, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
        (old_batch_norm, network),
        (nn.Linear(4, 3).state_dict(), lambda: nn.LazyLinear(3)),
    ):
        ours, theirs = build(), build()
        sw.load(ours, saved(state))
        theirs.load_state_dict(state)
        assert_same_tensors(ours.state_dict(), theirs.state_dict())


def test_a_recent_batch_norm_must_have_its_counter(saved):
    state = network().state_dict()
    del state["1.num_batches_tracked"]
    with pytest.raises(sw.MismatchError, match="num_batches_tracked"):
        sw.load(nn.DataParallel(network()), saved(state))


def test_post_hooks_see_the_new_values_and_may_excuse_keys(saved):
    source, target, seen = network(), network(), []
    state = source.state_dict()
    del state["2.bias"]
    alias = target[0].weight.detach()[1]

    def after(module, keys):
        seen.extend([alias.tolist(), module[2].weight.detach().numpy().sum()])
        module[0].bias.data.mul_(2)
        keys.missing_keys.remove("2.bias")

    target.register_load_state_dict_post_hook(after)
    sw.load(target, saved(state))
    assert seen == [state["0.weight"][1].tolist(), state["2.weight"].numpy().sum()]
    assert_bit_equal(target[0].bias, source[0].bias * 2)


class Packed(nn.Module):
    """Its state dict shares no memory with it."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
        self.extra = {"calls": torch.randn(2), "name": str(torch.rand(1))}

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[prefix + "ab"] = torch.stack([self.a, self.b])
        state[prefix + "_extra_state"] = self.extra

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "a"], state[prefix + "b"] = state.pop(prefix + "ab")
        super()._load_from_state_dict(state, prefix, *rest)

    def set_extra_state(self, extra):
        self.extra = extra


@pytest.mark.parametrize("name", ["a", "a.pt"])
def test_computed_entries_and_extra_state(tmp_path, name):
    source, target = nn.Sequential(Packed()), nn.Sequential(Packed())
    sw.save({"model": source}, tmp_path / name)
    sw.load({"model": target}, tmp_path / name)
    assert_same_tensors(dict(target.named_parameters()), dict(source.named_parameters()))
    assert repr(target[0].extra) == repr(source[0].extra)
    assert type(target[0].extra["calls"]) is torch.Tensor


class TakesOver(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.table, self.later = nn.Linear(2, 2), nn.Parameter(torch.zeros(1)), []

    def load_state_dict(self, state):
        self.table = nn.Parameter(state.pop("table"))
        self.later.append(state.pop("later"))
        self.inner.load_state_dict({k.removeprefix("inner."): v for k, v in state.items()})


def test_an_override_may_adopt_and_keep_tensors(saved):
    state = {"table": torch.randn(5), "later": torch.randn(2)}
    state |= nn.Linear(2, 2).state_dict(prefix="inner.")
    target = TakesOver()
    path = saved(state)
    sw.load(nn.DataParallel(target), path)
    path.unlink()
    assert_same_tensors(target.state_dict() | {"later": target.later[0] + 0}, state)
    assert type(target.table) is nn.Parameter
    assert target.table.requires_grad


def test_a_hooks_exception_comes_out_as_it_is(saved):
    target = network()
    add_pre_hook(target[2], lambda *_: {}["mine"])
    with pytest.raises(KeyError, match="mine"):
        sw.load(target, saved(network().state_dict()))


def tied():
    model = network()
    model[2].weight = model[0].weight
    return model


def test_a_meta_model_keeps_its_ties_and_its_optimizer(saved):
    source = tied()
    with torch.device("meta"):
        target = tied()
    optimizer = torch.optim.AdamW(target.parameters())
    target[0].weight.mark = 1
    sw.load(target, saved(source.state_dict()), device="cpu")
    assert_same_tensors(target.state_dict(), source.state_dict())
    assert target[2].weight is target[0].weight is optimizer.param_groups[0]["params"][0]
    assert target[0].weight.mark == 1
    step(target, optimizer)
    step(source, torch.optim.AdamW(source.parameters()))
    assert_same_tensors(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("policy", [{"missing": "ignore"}, {"keep": ["*.2.bias"]}, {"keep": ["m"]}])
def test_a_meta_tensor_is_never_left_without_data(saved, policy):
    state = network().state_dict()
    del state["2.bias"]
    with torch.device("meta"):
        target = network()
    with pytest.raises(sw.MismatchError, match=r"without data: 'm\."):
        sw.load({"m": target}, saved({"m": state}), policy)
    assert all(parameter.is_meta for parameter in target.parameters())


def test_a_meta_buffer_that_is_not_saved_is_named(saved):
    with torch.device("meta"):
        target = network()
        target[0].register_buffer("rotary", torch.ones(2), persistent=False)
    with pytest.raises(sw.UsageError, match=r"0\.rotary"):
        sw.load(target, saved(network().state_dict()))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
def test_keeping_a_submodule_keeps_all_that_is_in_it(saved, wrap):
    source, target = network().state_dict(), network()
    expected = source | {f"2.{key}": value.clone() for key, value in target[2].state_dict().items()}
    sw.load({"m": wrap(target)}, saved({"m": source}), {"keep": ["m.2"]})
    assert_same_tensors(target.state_dict(), expected)


def test_a_tied_target_refuses_an_untied_file(saved):
    with pytest.raises(sw.MismatchError, match="one tensor in the target"):
        sw.load(tied(), saved(network().state_dict()))


def test_an_averaged_model_loads_as_it_is(saved):
    source, target = (torch.optim.swa_utils.AveragedModel(network()) for _ in range(2))
    source.update_parameters(network())
    assert sw.load(target, saved(source.state_dict())).through_wrappers == []
    assert_same_tensors(target.state_dict(), source.state_dict())


def test_a_list_of_modules_is_one_model(saved, tmp_path):
    source = network()
    stages = [nn.ModuleDict({"0": nn.Linear(4, 4)}), nn.ModuleDict(network()[1:].named_children())]
    sw.load({"model": stages}, saved({"model": source.state_dict()}))
    sw.save(stages, tmp_path / "joined.pt")
    assert_same_tensors(torch.load(tmp_path / "joined.pt"), source.state_dict())
    with pytest.raises(sw.MismatchError, match="other"):
        sw.load(stages, saved(source.state_dict() | {"other": torch.ones(1)}))
    with pytest.raises(sw.UsageError, match=r"0\.weight"):
        sw.save([network(), network()], tmp_path / "clash")


def training(order=1):
    model = network()
    optimizer = torch.optim.AdamW(list(model.parameters())[::order], lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    return {"optimizer": optimizer, "model": model, "schedule": schedule}


def train(state, steps):
    for _ in range(steps):
        step(state["model"], state["optimizer"])
        state["schedule"].step()


@pytest.mark.parametrize("format", ["hdf5", "torch", "dcp", "by torch.save"])
def test_a_fresh_optimizer_and_its_schedule_go_on_exactly(tmp_path, format):
    source, target = training(), training(order=1 if format == "by torch.save" else -1)
    train(source, 2)
    if format == "by torch.save":
        torch.save({key: part.state_dict() for key, part in source.items()}, tmp_path / "a")
    else:
        sw.save(source, tmp_path / "a", format)
    sw.load(target, tmp_path / "a")
    train(source, 3)
    train(target, 3)
    assert_same_tensors(target["model"].state_dict(), source["model"].state_dict())
    assert target["schedule"].get_last_lr() == [pytest.approx(0.01)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_milestones_survive_dcps_text_keys(tmp_path):
    dcp.save({"schedule": training()["schedule"]}, checkpoint_id=tmp_path / "a")
    target = training()["schedule"]
    sw.load({"schedule": target}, tmp_path / "a")
    assert repr(target.milestones) == "Counter({3: 1})"


def test_optimizer_state_keeps_its_precision(tmp_path):
    source, target = training(), training()
    train(source, 1)
    source["optimizer"].state[source["model"][0].bias]["exp_avg_sq"].fill_(1e-10)
    target["model"].half()
    sw.save(source, tmp_path / "a")
    assert sw.load(target, tmp_path / "a").cast[0].narrows
    found = target["optimizer"].state[target["model"][0].bias]["exp_avg_sq"]
    assert_bit_equal(found, torch.full([4], 1e-10))


def test_changed_hyperparameters_are_logged_or_kept(tmp_path, caplog):
    sw.save(training(), tmp_path / "a")
    for policy, lr in (({"keep": ["*.param_groups.*.lr"]}, 0.5), (None, 0.1)):
        target = training()
        target["optimizer"].param_groups[0]["lr"] = 0.5
        sw.load(target, tmp_path / "a", policy)
        assert target["optimizer"].param_groups[0]["lr"] == lr
        assert ("lr was 0.5 and is now 0.1" in caplog.text) == (policy is None)


def test_a_run_resumes_past_a_damaged_step(tmp_path):
    source, target = training() | {"n": 0}, training() | {"n": 0}
    checkpoints = sw.Checkpointer(tmp_path, keep=2)
    assert checkpoints.resume(source) is None
    for source["n"] in (1, 2, 3):
        expected = copy.deepcopy(source["model"].state_dict())
        train(source, 1)
        checkpoints.async_save(source["n"], source)
    checkpoints.wait()
    assert checkpoints.steps() == [2, 3]
    data = next(path for path in (tmp_path / "step_3").iterdir() if path.name != "index.h5")
    weight = source["model"][2].weight.detach().numpy().tobytes()
    data.write_bytes(data.read_bytes().replace(weight, weight[::-1]))
    assert checkpoints.resume(target) == target["n"] == 2
    assert "step 3 was passed over" in checkpoints.report.warnings[0]
    assert_same_tensors(target["model"].state_dict(), expected)


def test_a_dropped_model_is_freed_at_once(tmp_path):
    def use():
        state = training()
        sw.register_sharded_hooks(state["model"])
        train(state, 1)
        sw.save(state, tmp_path / "a", overwrite=True)
        sw.load(state, tmp_path / "a")
        with pytest.raises(sw.MismatchError):
            sw.load(state["model"], tmp_path / "a")
        return [weakref.ref(kept) for kept in (state["model"], state["model"][0].weight)]

    use()  # PyTorch's first imports hold on to frames.
    gc.disable()
    try:
        assert [reference() for reference in use()] == [None, None]
    finally:
        gc.enable()


def test_a_schedule_follows_groups_that_come_in_another_order(tmp_path):
    def build(order):
        model = network()
        groups = [{"params": model[i].parameters(), "lr": 10.0**-i} for i in order]
        optimizer = torch.optim.SGD(groups)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        return {"schedule": schedule, "model": model, "optimizer": optimizer}

    sw.save(build([0, 2]), tmp_path / "a")
    sw.load(target := build([2, 0]), tmp_path / "a")
    train(target, 1)
    assert [group["lr"] for group in target["optimizer"].param_groups] == [0.01, 1]


def test_parameter_names_do_not_depend_on_the_other_keys(tmp_path):
    source, target = training(), training()
    train(source, 1)
    sw.save({"first": source["model"][0], **source}, tmp_path / "a")
    sw.load(target, tmp_path / "a")
    assert len(target["optimizer"].state) == 6


class Delegating(torch.optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def test_a_wrapped_optimizer_keeps_its_precision_too(tmp_path, caplog):
    source, target = training(), training()
    train(source, 1)
    sw.save(source, tmp_path / "a")
    target["model"].half()
    sw.load(target | {"optimizer": Delegating(target["optimizer"])}, tmp_path / "a")
    assert target["optimizer"].state[target["model"][0].bias]["exp_avg"].dtype == torch.float32
    assert "keeps its moments as torch.float32" in caplog.text


def test_a_run_of_one_module_and_a_warning_of_what_is_not_resumed(tmp_path):
    source, target = network(), network()
    checkpoints = sw.Checkpointer(tmp_path)
    checkpoints.save(1, source)
    assert checkpoints.resume(target) == 1
    assert_same_tensors(target.state_dict(), source.state_dict())
    checkpoints.save(2, {"model": source, "epoch": 3})
    checkpoints.resume({"model": target})
    assert checkpoints.report.warnings == ["saved, but not resumed: epoch"]
