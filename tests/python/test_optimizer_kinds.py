"""Optimizers with entries of their own, and of models that have no memory or no shapes yet."""

import pytest
import torch
from torch import nn

import shardwright as sw

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Lazy modules")


class Counting(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)

    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.state["totals"]["exp_avg"] = self.state["totals"].get("exp_avg", 0) + self.state["k"]
        scale = self.state["calls"] * self.state["totals"]["exp_avg"].item()
        self.param_groups[0]["lr"] = 0.1 / scale
        super().step()


class Eager(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


class Fading(torch.optim.SGD):
    """Its state dict has another key once it has been stepped."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        self.more = {}

    def step(self):
        self.more["steps"] = self.more.get("steps", 0) + 1
        self.param_groups[0]["lr"] = 0.1 / self.more["steps"]
        super().step()

    def state_dict(self):
        return super().state_dict() | self.more

    def load_state_dict(self, state):
        self.more = {key: state[key] for key in state.keys() - {"state", "param_groups"}}
        super().load_state_dict(state)


def build(kind, lazy=False):
    model = nn.Sequential(nn.LazyLinear(4) if lazy else nn.Linear(3, 4), nn.Linear(4, 4))
    return {"model": model, "optimizer": kind(model.parameters())}


def train(state, steps=2):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        (loss := state["model"](torch.ones(2, 3)).tanh().sum()).backward()
        state["optimizer"].step()
    return loss.item()


def save(state, path, how):
    if how == "torch.save":
        torch.save({name: part.state_dict() for name, part in state.items()}, path)
    else:
        sw.save(state, path, how)


def assert_resumes(saved, target, path, how):
    train(saved)
    save(saved, path, how)
    sw.load(target, path)
    assert train(target, 3) == train(saved, 3)


WRITERS = pytest.mark.parametrize("how", [None, "dcp", "torch.save"])


@WRITERS
@pytest.mark.parametrize("is_stepped", [False, True])
def test_entries_of_the_whole_optimizer_are_restored(tmp_path, how, is_stepped):
    target = build(Counting)
    if is_stepped:
        train(target, 5)
    assert_resumes(build(Counting), target, tmp_path / "saved", how)
    assert target["optimizer"].state["k"].item() == target["optimizer"].state["calls"] == 5


@WRITERS
def test_a_key_that_an_optimizer_gains_in_training_is_restored(tmp_path, how):
    assert_resumes(build(Fading), target := build(Fading), tmp_path / "saved", how)
    assert target["optimizer"].more == {"steps": 5}


def test_entries_that_were_not_saved_are_cleared(tmp_path):
    sw.save(build(Counting), tmp_path / "saved")
    train(target := build(Counting))
    sw.load(target, tmp_path / "saved")
    assert not target["optimizer"].state


@pytest.mark.parametrize("key", ["stray", "2.weight", 9])
def test_state_of_an_unlisted_parameter_is_refused(tmp_path, key):
    train(state := build(torch.optim.Adam))
    sw.save(state, tmp_path / "saved")
    read = sw.read(tmp_path / "saved")
    read["optimizer"]["state"][key] = read["optimizer"]["state"].pop("0.bias")
    sw.save(read, tmp_path / "damaged")
    with pytest.raises(sw.MismatchError, match="none of its groups lists"):
        sw.load(build(torch.optim.Adam), tmp_path / "damaged")


def test_an_entry_with_the_name_of_a_parameter_is_refused(tmp_path):
    model = nn.ParameterDict({"k": torch.ones(1)})
    (optimizer := Counting(model.parameters())).step()
    with pytest.raises(sw.UsageError, match="both a parameter and an entry"):
        sw.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")


@WRITERS
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, Eager])
def test_state_that_was_made_on_the_meta_device_is_loaded(tmp_path, how, kind):
    with torch.device("meta"):
        target = build(kind)
    assert_resumes(build(kind), target, tmp_path / "saved", how)


def test_state_on_the_meta_device_that_is_not_loaded(tmp_path):
    sw.save(build(torch.optim.Adam), tmp_path / "saved")
    with torch.device("meta"):
        eager = build(Eager)
        adagrad = build(
            lambda parameters: torch.optim.Adagrad(parameters, initial_accumulator_value=2)
        )
    with pytest.raises(sw.MismatchError, match="none was loaded in its place"):
        sw.load(eager, tmp_path / "saved", {"keep": ["optimizer"]})
    sw.load(adagrad, tmp_path / "saved", {"keep": ["optimizer"]})
    state = adagrad["optimizer"].state[adagrad["model"][0].bias]
    assert (state["step"].item(), state["sum"].tolist()) == (0, [2] * 4)


@WRITERS
def test_a_lazy_model_is_loaded_with_its_optimizer(tmp_path, how):
    saved, target = (build(torch.optim.Adam, lazy=True) for _ in range(2))
    assert_resumes(saved, target, tmp_path / "saved", how)


@pytest.mark.parametrize("setting", ["lr", "weight_decay"])
def test_groups_by_position_in_another_order_are_refused(tmp_path, setting):
    def build(order):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in "ab"})
        groups = [
            {"params": model[name].parameters(), setting: {"a": 0.1, "b": 0.2}[name]}
            for name in order
        ]
        optimizer = torch.optim.Adam(groups)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        }

    saved = build("ab")
    (saved["model"].a.weight.sum() + 5 * saved["model"].b.weight.sum()).backward()
    saved["optimizer"].step()
    saved["scheduler"].step()
    torch.save({key: value.state_dict() for key, value in saved.items()}, tmp_path / "a.pt")
    with pytest.raises(sw.MismatchError, match="another order"):
        sw.load(build("ba"), tmp_path / "a.pt")
    sw.load(same := build("ab"), tmp_path / "a.pt")
    assert torch.equal(
        same["optimizer"].state[same["model"].b.weight]["exp_avg"],
        saved["optimizer"].state[saved["model"].b.weight]["exp_avg"],
    )
