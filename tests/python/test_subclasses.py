"""Tensor subclasses: torchao's float8 training, low-bit optimizers and quantised weights."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils._pytree import tree_map_only

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors
from programs import ROOT, run_on_gloo

pytest.importorskip("torchao")
from torchao import optim as low_bit
from torchao import quantization as ao
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.quantized_training import int8_weight_only_quantized_training

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8 by group": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "int8 activations": ao.Int8DynamicActivationInt8WeightConfig,
    "float8": ao.Float8WeightOnlyConfig,
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int6": lambda: ao.IntxWeightOnlyConfig(torch.int6, ao.PerGroup(32)),
    "int8 training": int8_weight_only_quantized_training,
}
OPTIMIZERS = [low_bit.AdamW8bit, low_bit.AdamW4bit, low_bit.AdamWFp8]
X = torch.linspace(-1, 1, 16 * 64).view(16, 64)


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def plain(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))


def quantised(seed, config="int8", device="cpu"):
    ao.quantize_(model := plain(seed, device), CONFIGS[config]())
    return model


def float8(seed, device="cpu"):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(plain(seed, device), config=config)


def trainer(model, optimizer=low_bit.AdamW8bit, **how):
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.01, **how)}


def train(state, steps=2):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](X).square().sum().backward()
        state["optimizer"].step()
    return state


def inner(tensor, name=""):
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: tensor.detach().clone()}
    parts = tensor.__tensor_flatten__()[0]
    return {k: v for p in parts for k, v in inner(getattr(tensor, p), f"{name}.{p}").items()}


def everything(state):
    """Each plain tensor within a model and its optimizer, under a name that has the classes."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        own = state["optimizer"].state[parameter] if "optimizer" in state else {}
        for key, tensor in {"": parameter, **own}.items():
            found |= inner(tensor, f"{name}.{key} {type(tensor).__name__}")
    return found


@pytest.mark.parametrize("config", CONFIGS)
def test_quantised_weights_load_exactly(tmp_path, config):
    model = quantised(0, config)
    sw.save(model, tmp_path / "a")
    for target in (quantised(1, config), quantised(1, config, "meta")):
        weight = target[0].weight
        sw.load(target, tmp_path / "a")
        assert target[0].weight is weight
        assert isinstance(weight, nn.Parameter)
        assert_same_tensors(everything({"model": target}), everything({"model": model}))
        assert_bit_equal(target(X), model(X))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "dcp", "a.h5"])
def test_formats_and_state_dicts(tmp_path, name):
    state, path = train(trainer(plain(0))) | {"frozen": quantised(0)}, tmp_path / name
    sw.save(state, path, "dcp" if name == "dcp" else None)
    assert sw.diff(state, path) == []
    frozen = quantised(1)
    own = frozen.state_dict()
    sw.load(target := trainer(plain(1)) | {"frozen": own}, path)
    assert type(own["0.weight"]) is type(frozen[0].weight)
    assert_bit_equal(frozen(X), state["frozen"](X))
    assert_same_tensors(everything(target), everything(state))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_low_bit_optimizer_resumes_exactly(tmp_path, optimizer, steps_before):
    state = train(trainer(plain(0), optimizer))
    checkpoints = sw.Checkpointer(tmp_path)
    checkpoints.async_save(1, state).result()
    pending = checkpoints.async_save(2, train(state))
    train(state)
    pending.result()
    target = train(trainer(plain(1), optimizer), steps_before)
    steps = []
    target["optimizer"].register_step_pre_hook(lambda *_: steps.append(1))
    generator = torch.get_rng_state()
    assert checkpoints.resume(target) == 2
    assert not steps
    assert_bit_equal(torch.get_rng_state(), generator)
    assert_same_tensors(everything(train(target)), everything(state))


@pytest.mark.parametrize("make", [float8, functools.partial(quantised, config="int8 training")])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, low_bit.AdamW8bit])
def test_training_with_subclasses_for_weights_resumes_exactly(tmp_path, make, optimizer):
    state = train(trainer(make(0), optimizer))
    sw.save(state, tmp_path / "a")
    for target in (trainer(make(1), optimizer), trainer(make(1, device="meta"), optimizer)):
        sw.load(target, tmp_path / "a")
        assert_same_tensors(everything(target), everything(state))
    for one in (state, target):
        torch.manual_seed(2)  # Rounding to int8 is stochastic.
        train(one)
    assert_same_tensors(everything(target), everything(state))


def test_float8_weights_are_plain_weights(tmp_path):
    model = float8(0)
    wanted = plain(0).state_dict()
    sw.save(model, tmp_path / "ours.pt")
    assert_same_tensors(torch.load(tmp_path / "ours.pt"), wanted)
    torch.save(model.state_dict(), tmp_path / "theirs.pt")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp")
    dcp.save(model.state_dict(), storage_writer=sw.StorageWriter(tmp_path / "adapted"))
    for name in ("ours.pt", "theirs.pt", "dcp", "adapted"):
        sw.load(target := plain(1), tmp_path / name)
        assert_same_tensors(target.state_dict(), wanted)
        sw.load(target := float8(1), tmp_path / name)
        assert_bit_equal(target(X), model(X))
    target = float8(1)
    dcp.load(target.state_dict(), storage_reader=sw.StorageReader(tmp_path / "ours.pt"))
    assert_bit_equal(target(X), model(X))


def test_a_scale_that_was_computed_ahead_does_not_outlive_its_weights(tmp_path):
    model, target = float8(0), float8(1)
    model[0].weight._precomputed_scale = target[0].weight._precomputed_scale = torch.tensor(3.0)
    sw.save(model, tmp_path / "a")
    assert model[0].weight._precomputed_scale == 3
    assert_same_tensors(sw.read(tmp_path / "a"), plain(0).state_dict())
    sw.load(target, tmp_path / "a")
    assert target[0].weight._precomputed_scale is None


@pytest.mark.parametrize(
    ("saved", "wanted", "words"),
    [
        ("int8", "int8 by group", r"block_size=\[1, 32\]"),
        ("int8", "int8 activations", "QuantizeTensorToInt8Kwargs"),
        ("int4", "int6", "target_dtype=int6"),
        ("int8", "float8", "Float8Tensor"),
        ("int8", None, "Int8Tensor"),
        (None, "int8", "a plain tensor in the checkpoint"),
    ],
)
def test_another_quantisation_is_refused_before_anything_changes(tmp_path, saved, wanted, words):
    sw.save(quantised(0, saved) if saved else plain(0), tmp_path / "a")
    model = quantised(1, wanted) if wanted else plain(1)
    before = everything({"model": model})
    for target in (model, model.state_dict()):
        with pytest.raises(sw.MismatchError, match=words) as caught:
            sw.load(target, tmp_path / "a")
        assert ".weight" in str(caught.value)
        with pytest.raises(sw.MismatchError):
            sw.load(target, tmp_path / "a", {"missing": ["*"], "unexpected": ["*"]})
    assert_same_tensors(everything({"model": model}), before)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.AdamW, low_bit.AdamW4bit, functools.partial(low_bit.AdamW8bit, block_size=128)],
)
def test_another_optimizer_is_refused_before_anything_changes(tmp_path, optimizer, steps_before):
    sw.save(train(trainer(plain(0))), tmp_path / "a")
    target = train(trainer(plain(1), optimizer), steps_before)
    before = everything(target)
    with pytest.raises(sw.MismatchError, match=r"(?s)weight\.exp_avg.*OptimState8bit"):
        sw.load(target, tmp_path / "a")
    assert_same_tensors(everything(target), before)


def test_codes_are_not_cast_without_their_scales(tmp_path):
    sw.save(quantised(0, "int8 training"), tmp_path / "a")
    rules = [{"drop": ["*.scale", "*.__subclass__"]}, {"rename": {"from": "*.int_data", "to": "*"}}]
    rules.append({"cast": {"match": "*.weight", "to": "float32"}})
    with pytest.raises(sw.Error, match="scale"):
        sw.load(plain(1), tmp_path / "a", {"rules": rules})


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_low_bit_state_does_not_follow_a_weight_that_a_rule_rearranges(tmp_path, optimizer):
    def make():
        return trainer(nn.Sequential(nn.Linear(64, 64)), optimizer)

    sw.save(train(make()), tmp_path / "a")
    with pytest.raises(sw.Error, match="exp_avg"):
        sw.load(make(), tmp_path / "a", {"rules": [{"transpose": {"match": "model.0.weight"}}]})


def test_low_bit_state_follows_a_weight_that_a_rule_renames(tmp_path):
    sw.save(state := train(trainer(plain(0))), tmp_path / "a")
    target = trainer(nn.ModuleDict({"new": (model := plain(1))}))
    sw.load(
        target, tmp_path / "a", {"rules": [{"rename": {"from": "model.*", "to": "model.new.*"}}]}
    )
    assert_same_tensors(everything(target | {"model": model}), everything(state))


def test_policies_wrappers_and_hooks_move_a_subclass_whole(tmp_path):
    model = quantised(0)
    sw.save({"module": model}, tmp_path / "wrapped")
    sw.save({"old": model}, tmp_path / "old")

    def rename(module, state, *_):
        for key in list(state):
            state[key.removeprefix("old.")] = state.pop(key)

    (hooked := quantised(1)).register_load_state_dict_pre_hook(rename)
    for target, name, policy in (
        (quantised(1), "wrapped", None),
        (quantised(1), "old", {"rules": [{"rename": {"from": "old.*", "to": "*"}}]}),
        (hooked, "old", None),
    ):
        sw.load(target, tmp_path / name, policy)
        assert_bit_equal(target(X), model(X))

    target = quantised(1)
    before = inner(target[0].weight)
    sw.load(target, tmp_path / "wrapped", {"keep": ["0.weight"]})
    assert_same_tensors(inner(target[0].weight), before)
    assert_same_tensors(inner(target[2].weight), inner(model[2].weight))
    with pytest.raises(sw.MismatchError, match=r"2\.weight"):
        sw.load(target[:1], tmp_path / "wrapped")
    sw.load(target[:1], tmp_path / "wrapped", {"unexpected": ["*2.weight.*", "*2.bias"]})
    sw.save(model[:1], tmp_path / "short")
    with pytest.raises(sw.MismatchError, match=r"2\.weight"):
        sw.load(target, tmp_path / "short")
    sw.load(target, tmp_path / "short", {"missing": ["2.weight.*", "2.bias"]})


def test_tied_weights_stay_one(tmp_path):
    def tied(seed):
        layer = quantised(seed)[0]
        return nn.ModuleDict({"a": layer, "b": layer})

    sw.save(model := tied(0), tmp_path / "a")
    sw.load(target := tied(1), tmp_path / "a", {"rules": [{"drop": ["b.*"]}]})
    assert_bit_equal(target["b"](X), model["a"](X))


def test_read_gives_the_parts_and_diff_sees_each(tmp_path):
    model = quantised(0)
    sw.save(model, tmp_path / "a")
    parts = sw.read(tmp_path / "a")["0.weight"]
    assert parts.pop("__subclass__").startswith("torchao.Int8Tensor [128, 64] with")
    assert_same_tensors({f".{k}": v for k, v in parts.items()}, inner(model[0].weight))
    sw.save(sw.read(tmp_path / "a"), tmp_path / "again")
    assert sw.diff(model, tmp_path / "again") == []
    model[0].weight.scale[3] *= 2
    model[2].weight.reduce_range = True
    found = {difference.name for difference in sw.diff(model, tmp_path / "a")}
    assert found == {"0.weight.scale", "2.weight.__subclass__"}


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_an_object_gets_a_subclass_only_where_it_declares_one(tmp_path):
    weight = quantised(0)[0].weight.detach()
    sw.save({"held": Holder(weight)}, tmp_path / "a")
    sw.load({"held": (holder := Holder(quantised(1)[0].weight.detach()))}, tmp_path / "a")
    assert_same_tensors(inner(holder.value), inner(weight))
    with pytest.raises(sw.MismatchError, match=r"'held\.value' holds a tensor subclass"):
        sw.load({"held": Holder(None)}, tmp_path / "a")

    sw.save({"optimizer": train(trainer(plain(0)))["optimizer"].state_dict()}, tmp_path / "b")
    with pytest.raises(sw.MismatchError, match="optimizer itself"):
        sw.load({"optimizer": trainer(plain(0))["optimizer"].state_dict()}, tmp_path / "b")


class Times(torch.Tensor):
    """Its one inner tensor has its shape and dtype, but is not its value."""

    def __new__(cls, elements, factor):
        return cls._make_wrapper_subclass(cls, elements.shape, dtype=elements.dtype)

    def __init__(self, elements, factor):
        self.elements, self.factor = elements, factor

    def __tensor_flatten__(self):
        return ["elements"], self.factor

    @staticmethod
    def __tensor_unflatten__(tensors, factor, *_):
        return Times(tensors["elements"], factor)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Times(args[0].elements, args[0].factor)
        return func(
            *tree_map_only(cls, lambda t: t.elements * float(t.factor), args), **kwargs or {}
        )


@pytest.mark.parametrize("factor", [2.0, "2"])
def test_a_wrapper_that_changes_its_elements_is_not_taken_for_them(tmp_path, factor):
    sw.save({"w": Times(torch.ones(3), factor)}, tmp_path / "a")
    sw.load({"w": (target := Times(torch.zeros(3), factor))}, tmp_path / "a")
    assert (target + 0).tolist() == [2, 2, 2]
    for other in (torch.zeros(3), Times(torch.zeros(3), 3.0)):
        with pytest.raises(sw.MismatchError):
            sw.load({"w": other}, tmp_path / "a")


@pytest.mark.parametrize("config", CONFIGS)
def test_quantised_weights_that_torch_save_has_pickled(tmp_path, config):
    model = quantised(0, config)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    for as_target in (lambda model: model, nn.Module.state_dict):
        sw.load(as_target(target := quantised(1, config)), tmp_path / "a.pt")
        assert_same_tensors(everything({"model": target}), everything({"model": model}))
        for other in (plain(1), *(quantised(1, name) for name in CONFIGS if name != config)):
            with pytest.raises(sw.MismatchError, match=r"0\.weight"):
                sw.load(as_target(other), tmp_path / "a.pt")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_low_bit_state_that_torch_save_has_pickled(tmp_path, optimizer):
    state = train(trainer(plain(0), optimizer))
    torch.save({key: one.state_dict() for key, one in state.items()}, tmp_path / "a.pt")
    for steps_before in (0, 1):
        sw.load(target := train(trainer(plain(1), optimizer), steps_before), tmp_path / "a.pt")
        assert_same_tensors(everything(target), everything(state))


def test_parts_that_dcp_has_pickled_are_refused_by_name(tmp_path):
    state = train(trainer(plain(0)))
    dcp.save({key: one.state_dict() for key, one in state.items()}, checkpoint_id=tmp_path / "a")
    with pytest.raises(sw.FormatError, match="OptimState8bit"):
        sw.load(trainer(plain(1)), tmp_path / "a")
    sw.load({"model": (model := plain(1))}, tmp_path / "a")
    assert_same_tensors(model.state_dict(), state["model"].state_dict())

    dcp.save(quantised(0).state_dict(), checkpoint_id=tmp_path / "b")
    with pytest.raises(sw.FormatError, match="Int8Tensor"):
        sw.load(plain(1), tmp_path / "b")
    for target in (quantised(1), quantised(1).state_dict()):
        with pytest.raises(sw.MismatchError, match=r"0\.weight.*dcp\.save pickled"):
            sw.load(target, tmp_path / "b")

    dcp.save({"w": Times(X, 2.0)}, checkpoint_id=tmp_path / "c")
    with pytest.raises(sw.FormatError, match="Times"):
        sw.load({"w": X.clone()}, tmp_path / "c")


def test_dcps_storage_classes_refuse_parts(tmp_path):
    with pytest.raises(dcp.CheckpointException, match=r"'0\.weight' is a Int8Tensor"):
        dcp.save(quantised(0).state_dict(), storage_writer=sw.StorageWriter(tmp_path / "a"))


def test_inside_dtensors_on_four_ranks_and_fewer(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/interop"), prepend=":")
    script = Path(__file__).parent / "subclass_ranks.py"
    assert run_on_gloo(script, tmp_path, ranks=4, forked=True).stdout.count("passed") == 4 * 10


def test_a_pickled_subclass_that_holds_itself_is_no_plain_tensor(tmp_path):
    tensor = Times(torch.ones(3), [])
    tensor.factor.append(vars(tensor))
    torch.save({"w": tensor}, tmp_path / "a.pt")
    with pytest.raises(sw.Error, match="Times"):
        sw.load({"w": torch.zeros(3)}, tmp_path / "a.pt")


def test_an_optimizer_whose_rate_is_a_tensor_takes_a_saved_number(tmp_path):
    model = nn.Linear(2, 2)
    sw.save({"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.5)}, tmp_path)
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.1), foreach=False)
    sw.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert optimizer.param_groups[0]["lr"].item() == 0.5
