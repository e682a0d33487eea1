"""Values that are stored as simpler ones come back as what they were."""

import random
from collections import Counter, defaultdict, deque, namedtuple

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

import shardwright as sw
from torch_names import needs_pytorch

Step = namedtuple("Step", "seen reward")
FORMATS = [("c", None), ("c.pt", None), ("c.safetensors", None), ("c.h5", None), ("c", "dcp")]
every_format = pytest.mark.parametrize(("name", "format"), FORMATS)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Extra(torch.nn.Linear):
    def __init__(self, extra=None):
        super().__init__(1, 1)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def assert_array(found, wanted):
    assert type(found) is np.ndarray
    np.testing.assert_array_equal(found, wanted, strict=True)


@every_format
def test_arrays_come_back_as_arrays(tmp_path, name, format):
    order, path = np.arange(5), tmp_path / name
    state = {
        "sampler": Holder(order=order, seen=[np.ones((2, 0)), torch.ones(1), np.array(True)]),
        "model": Extra(order * 2),
        "rng": sw.PerRank(np.random.RandomState(1).get_state()),
    }
    sw.save(state, path, format)
    target = {"sampler": Holder(order=None, seen=[]), "model": Extra(), "rng": sw.PerRank(None)}
    sw.load(target, path)
    loaded = target["sampler"].state
    assert_array(loaded["order"], order)
    assert_array(loaded["seen"][0], np.ones((2, 0)))
    assert type(loaded["seen"][1]) is torch.Tensor
    assert_array(loaded["seen"][2], np.array(True))
    assert_array(target["model"].extra, order * 2)
    assert_array(target["rng"].value[1], state["rng"].value[1])
    assert_array(sw.read(path)["sampler"]["order"], order)
    assert type(sw.read(path, library="torch")["sampler"]["order"]) is torch.Tensor


def test_a_declared_tensor_stays_one(tmp_path):
    sw.save({"own": sw.PerRank([np.ones(2)])}, tmp_path / "c")
    target = {"own": sw.PerRank([tensor := torch.zeros(2, dtype=torch.float64)])}
    sw.load(target, tmp_path / "c")
    assert target["own"].value[0] is tensor
    assert tensor.tolist() == [1, 1]


def test_owners_and_diff_see_no_marks(tmp_path):
    for name in ("c.pt", "c.h5"):
        sw.save({"model": Extra(np.arange(2)), "l": [{"a": Step(1, 2)}]}, tmp_path / name)
    model = torch.load(tmp_path / "c.pt", weights_only=True)["model"]
    assert list(vars(model)) == ["_metadata"]
    assert model["_extra_state"].tolist() == [0, 1]
    with h5py.File(tmp_path / "c.h5") as file:
        assert list(file["model/_extra_state"]) == [0, 1]
        assert not file["model"].attrs
    twin = {"model": model, "l": [{"a": (1, 2)}]}
    assert sw.diff(twin, tmp_path / "c.pt") == []
    sw.save({"a": np.arange(2)}, tmp_path / "array.safetensors")
    sw.save({"a": torch.arange(2)}, tmp_path / "tensor.safetensors")
    files = [tmp_path / "array.safetensors", tmp_path / "tensor.safetensors"]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert_array(safetensors.numpy.load_file(files[0])["a"], np.arange(2))


@pytest.mark.parametrize("saver", ["torch", "dcp"])
def test_pickled_arrays_fill_arrays(tmp_path, saver):
    path, generator = tmp_path / "c", np.random.RandomState(3)
    columns = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    state = {"columns": columns, "rng": generator.get_state(), "s": {"all": [np.arange(2)]}}
    torch.save(state, path) if saver == "torch" else dcp.save(state, checkpoint_id=path)
    filled, other = np.zeros((2, 3)), np.random.RandomState(4)
    target = {"columns": filled, "rng": other.get_state(), "s": Holder(all=[np.zeros(2, int)])}
    sw.load(target, path)
    assert_array(filled, columns)
    assert_array(target["s"].state["all"][0], np.arange(2))
    other.set_state(target["rng"])
    assert other.rand() == generator.rand()
    with pytest.raises(sw.MismatchError, match="columns"):
        sw.load({**target, "columns": np.zeros(5)}, path)


@pytest.mark.parametrize("format", [None, "dcp"])
def test_dcp_loads_arrays_through_the_reader(tmp_path, format):
    state = {"a": np.ones(3), "many": [np.arange(2)], "t": np.ones(2, np.float32)}
    dcp.save(state, storage_writer=sw.StorageWriter(tmp_path / "c", format))
    target = {"a": np.zeros(3), "many": [], "t": (tensor := torch.zeros(2))}
    dcp.load(target, storage_reader=sw.StorageReader(tmp_path / "c"))
    assert_array(target["a"], np.ones(3))
    assert_array(target["many"][0], np.arange(2))
    assert tensor.tolist() == [1, 1]


@every_format
def test_namedtuples_come_back_or_are_refused(tmp_path, name, format):
    path, step = tmp_path / name, Step(torch.ones(1), 0.5)
    sw.save({"s": Holder(queue=deque([step], 9), all=[Step(1, 2)]), "n": 1}, path, format)
    target = {"s": Holder(queue=deque(maxlen=9), all=[]), "n": 0}
    with pytest.raises(sw.UsageError, match=r"allow=.*Step"):
        sw.load(target, path)
    assert target["n"] == 0
    sw.load(target, path, allow=[Step])
    assert target["s"].state["queue"][0].reward == 0.5
    assert target["s"].state["all"][0].reward == 2
    # One of the target's own shows that the class is trusted.
    target = {"s": Holder(queue=deque(maxlen=9), all=[Step(0, 0)])}
    sw.load(target, path)
    assert target["s"].state["queue"][0].seen.tolist() == [1]


def test_generators_and_defaultdicts_come_back(tmp_path, caplog):
    extra = {
        "counts": defaultdict(list, a=[1]),
        "odd": defaultdict(lambda: 1, a=2),
        "numpy": np.random.Generator(np.random.Philox(1)),
        "legacy": np.random.RandomState(2),
        "torch": torch.Generator().manual_seed(3),
        "python": random.Random(4),
    }
    sw.save({"model": Extra(extra), "own": extra["python"]}, tmp_path / "c")
    sw.load({"model": (model := Extra()), "own": (own := random.Random())}, tmp_path / "c")
    assert own.getstate() == extra["python"].getstate()
    assert (model.extra["counts"]["a"], model.extra["counts"]["b"]) == ([1], [])
    assert model.extra["odd"] == {"a": 2}
    assert "odd' is now a plain dict" in caplog.text
    for name in ("numpy", "legacy", "python"):
        assert model.extra[name].random() == extra[name].random()
    assert torch.equal(model.extra["torch"].get_state(), extra["torch"].get_state())


@needs_pytorch("2.6", "bytes and sets in weights_only loads")
def test_no_warning_for_what_pytorch_accepts(tmp_path):
    state = {"c": Counter([1]), "s": {1}, "z": 1j, "d": torch.bfloat16, "n": torch.Size([1])}
    state |= {"b": bytearray(b"a"), "at": torch.device("cpu")}
    assert not sw.save(state, tmp_path / "a.pt").warnings
    assert torch.load(tmp_path / "a.pt", weights_only=True) == state
    (warning,) = sw.save({**state, "q": deque()}, tmp_path / "b.pt").warnings
    assert "deque" in warning
    assert "Counter" not in warning
