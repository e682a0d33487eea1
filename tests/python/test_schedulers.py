"""A resumed schedule gives the rates of a run that was never stopped."""

import pytest
import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.optim import lr_scheduler as lr

import shardwright as sw
from test_optimizers import save_flat

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
RATES = {"body": 1e-3, "head": 1e-1}


def rates_of(optimizer, factor=1):
    return [group["lr"] * factor for group in optimizer.param_groups]


class Decay:
    """A user's own, with a list of floors, and a dict of rates by the number of the group."""

    def __init__(self, optimizer):
        self.opt = optimizer
        self.state = {
            "floors": rates_of(optimizer, 0.3),
            "now": dict(enumerate(rates_of(optimizer))),
        }

    def step(self):
        for i, group in enumerate(self.opt.param_groups):
            group["lr"] = max(self.state["now"][i] * 0.8, self.state["floors"][i])
            self.state["now"][i] = group["lr"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def accelerated(scheduler):
    return AcceleratedScheduler(scheduler, scheduler.optimizer, step_with_optimizer=False)


BY_STEPS = {
    "linear": lambda o: lr.LinearLR(o, 1.0, 0.0, 10),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 10, eta_min=1e-4),
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "accelerated": lambda o: accelerated(lr.LambdaLR(o, lambda step: 1 / (1 + step))),
    "sequential": lambda o: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1), lr.ExponentialLR(o, 0.5)], [5]
    ),
    "chained": lambda o: lr.ChainedScheduler([lr.StepLR(o, 2), lr.CosineAnnealingLR(o, 9)]),
    "one cycle": lambda o: lr.OneCycleLR(o, rates_of(o, 2), total_steps=12),
    "cyclic": lambda o: lr.CyclicLR(o, rates_of(o), rates_of(o, 3), 2),
}
SCHEDULERS = BY_STEPS | {
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=0, factor=0.5, min_lr=rates_of(o, 0.05)),
    "own": Decay,
}


def build(make, order="body head", rates=RATES):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in RATES})
    groups = [{"params": model[name].parameters(), "lr": rates[name]} for name in order.split()]
    optimizer = torch.optim.AdamW(groups)
    return {"scheduler": make(optimizer), "optimizer": optimizer, "model": model}


def train(state, steps):
    """Returns the rate and the momentum that each layer had at each step."""
    seen = []
    for _ in range(steps):
        groups = {group["params"][0]: group for group in state["optimizer"].param_groups}
        own = [groups[layer.weight] for layer in state["model"].values()]
        seen.append([(float(group["lr"]), group["betas"][0]) for group in own])
        sum(p.sum() for p in state["model"].parameters()).backward()
        state["optimizer"].step()
        state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], lr.ReduceLROnPlateau))
    return seen


class Application:
    """Passes on the state dicts of its parts, with the optimizer's by name."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return self.parts | {"scheduler": self.parts["scheduler"].state_dict()}

    def load_state_dict(self, state):
        self.parts["scheduler"].load_state_dict(state["scheduler"])


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("order", ["body head", "head body"])
@pytest.mark.parametrize("hold", [dict, lambda parts: {"app": Application(parts)}])
def test_a_schedule_follows_its_groups_without_a_warning(tmp_path, make, order, hold):
    train(source := build(make), 3)
    sw.save(hold(source), tmp_path / "a", sync=False)
    assert sw.load(hold(target := build(make, order)), tmp_path / "a").warnings == []
    assert train(target, 6) == train(source, 6)


def test_a_state_dict_of_a_scheduler_follows_too(tmp_path):
    train(source := build(BY_STEPS["cyclic"]), 3)
    sw.save(source, tmp_path / "a")
    target = build(BY_STEPS["cyclic"], "head body")
    sw.load(parts := target | {"scheduler": target["scheduler"].state_dict()}, tmp_path / "a")
    target["scheduler"].load_state_dict(parts["scheduler"])
    assert train(target, 4) == train(source, 4)


def test_rates_that_are_tensors_follow_too(tmp_path):
    def with_tensors(order):
        return build(BY_STEPS["lambda"], order, {k: torch.tensor(r) for k, r in RATES.items()})

    train(source := with_tensors("body head"), 3)
    sw.save(source, tmp_path / "a")
    assert sw.load(target := with_tensors("head body"), tmp_path / "a").warnings == []
    assert train(target, 4) == train(source, 4)


def test_a_schedule_follows_flattened_groups(tmp_path):
    train(source := build(BY_STEPS["lambda"]), 3)
    save_flat(source, tmp_path / "flat", scheduler=source["scheduler"])
    sw.load(target := build(BY_STEPS["lambda"], "head body"), tmp_path / "flat")
    assert train(target, 4) == train(source, 4)


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_what_may_or_may_not_belong_to_groups_is_refused(tmp_path, kind):
    def with_counts(order, counts):
        state = build(Decay, order)
        state["scheduler"].state["counts"] = kind(counts)
        return state

    sw.save(with_counts("body head", [3, 4]), tmp_path / "a")
    with pytest.raises(sw.MismatchError, match=r"scheduler\.counts.*must follow"):
        sw.load(with_counts("head body", [0, 0]), tmp_path / "a")
    sw.load(with_counts("head body", [0, 0]), tmp_path / "a", {"keep": ["*.counts"]})
    sw.load(target := with_counts("body head", [0, 0]), tmp_path / "a")
    assert list(target["scheduler"].state["counts"]) == [3, 4]


def test_a_scheduler_alone_is_refused_if_its_groups_have_moved(tmp_path):
    train(source := build(BY_STEPS["lambda"]), 3)
    sw.save(source, tmp_path / "a")
    with pytest.raises(sw.MismatchError, match="with its optimizer"):
        sw.load({"scheduler": build(BY_STEPS["lambda"], "head body")["scheduler"]}, tmp_path / "a")
    sw.load({"scheduler": (alone := build(BY_STEPS["lambda"])["scheduler"])}, tmp_path / "a")
    assert alone.last_epoch == 3


@pytest.mark.parametrize("make", BY_STEPS.values(), ids=BY_STEPS)
@pytest.mark.parametrize(
    ("keep", "rates"),
    [
        (["*.param_groups.*.lr"], {"body": 0.02, "head": 0.5}),
        (["*.lr", "*.initial_lr", "*.base_lrs"], {"body": 0.02, "head": 0.5}),
        (["*.param_groups.*.lr"], RATES),
        (["*.param_groups.1.lr"], RATES | {"head": 0.5}),
    ],
)
def test_keep_gives_the_new_schedule_from_the_first_step(tmp_path, make, keep, rates):
    train(source := build(make), 4)
    sw.save(source, tmp_path / "a", sync=False)
    # A group whose rate is not kept takes the saved one, whatever it was built with.
    target = build(make, rates=rates | ({"body": 0.7} if "1" in keep[0] else {}))
    report = sw.load(target, tmp_path / "a", {"keep": keep})
    assert train(target, 5) == train(build(make, rates=rates), 9)[4:]
    assert not [warning for warning in report.warnings if "param_groups.0" not in warning]


def test_a_kept_scheduler_starts_anew_and_a_stepped_one_cannot_go_back(tmp_path):
    train(source := build(BY_STEPS["linear"]), 4)
    sw.save(source, tmp_path / "a")
    sw.load(target := build(BY_STEPS["linear"]), tmp_path / "a", {"keep": ["*.lr", "scheduler"]})
    assert train(target, 6) == train(build(BY_STEPS["linear"]), 6)
    with pytest.raises(sw.UsageError, match="has been stepped"):
        sw.load(target, tmp_path / "a", {"keep": ["*.lr"]})


def test_another_base_rate_is_still_a_warning(tmp_path):
    train(source := build(BY_STEPS["linear"]), 4)
    sw.save(source, tmp_path / "a")
    target = build(BY_STEPS["linear"], rates=RATES | {"head": 0.5})
    (warning,) = sw.load(target, tmp_path / "a").warnings
    assert "param_groups.1.initial_lr was 0.5 and is now 0.1" in warning
