"""Tensors, plain values and foreign objects, in one process."""

import argparse
import collections
import os
import pickle
import random
import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors, dtype_name, refusal
from programs import run
from torch_names import known_dtypes

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu float4_e2m1fn_x2 bits8 bits16"""


def random_bits(dtype):
    most = 2 if dtype == torch.bool else 256
    return torch.randint(most, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_crosses_both_ways(tmp_path):
    state = {name: random_bits(getattr(torch, name)) for name in known_dtypes(DTYPES)}
    sw.save(state, tmp_path / "ours.pt")
    assert_same_tensors(torch.load(tmp_path / "ours.pt"), state)
    torch.save(state, tmp_path / "theirs.pt")
    target = {dtype_name(t.dtype): random_bits(t.dtype) for t in state.values()}
    sw.load(target, tmp_path / "theirs.pt")
    assert_same_tensors(target, state)
    assert_same_tensors(sw.read(tmp_path / "theirs.pt"), state)


def test_views_are_filled_in_place_and_saved_by_value(tmp_path):
    saved = torch.randn(4, 3, dtype=torch.complex64)
    sw.save({"w": saved.conj(), "t": saved.real.t()}, tmp_path / "a.pt")
    memory = torch.zeros(6, 8)
    target = {"w": torch.zeros_like(saved), "t": memory[::2, 1:5]}
    version = memory._version
    sw.load(target, tmp_path / "a.pt")
    assert_same_tensors(target, {"w": saved.conj(), "t": saved.real.t()})
    assert memory.count_nonzero() == 12
    assert memory._version > version


def test_plain_values_are_replaced_in_their_dict(tmp_path):
    saved = {"step": 7, "big": -(2**80), "k": [{"a": 1}, {"b": (2, b"x")}], "in": {"name": "é"}}
    torch.save(saved, tmp_path / "a.pt")
    inner, shared = {"name": None}, []
    target = {"step": 0, "big": 0, "k": shared, "in": inner}
    sw.load(target, tmp_path / "a.pt")
    assert target == saved
    assert target["in"] is inner
    assert shared == []


def test_read_gives_what_torch_load_gives(tmp_path):
    model = torch.nn.BatchNorm1d(3)
    plain = {
        "set": {1, 2},
        "counter": collections.Counter([3, 3]),
        "queue": collections.deque([1, 2], 5),
        "lists": collections.defaultdict(list, a=[1]),
        "size": torch.Size([2]),
        "dtype": torch.bfloat16,
        "device": torch.device("cuda:1"),
        "complex": 1j,
        "best": np.float32(0.5),
    }
    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    tied = torch.nn.Parameter(torch.ones(2))
    state = {"model": model.state_dict(), "a": tied, "b": tied, "plain": plain, "array": array}
    torch.save(state, tmp_path / "a.pt")
    found = sw.read(tmp_path / "a.pt")
    assert repr(found["plain"]) == repr(plain)
    assert found["array"].tolist() == array.tolist()
    assert found["model"]._metadata == state["model"]._metadata
    assert found["a"] is found["b"]
    assert type(found["a"]) is torch.nn.Parameter
    sw.save(plain, tmp_path / "b.pt")
    assert repr(torch.load(tmp_path / "b.pt", weights_only=False)) == repr(
        plain | {"lists": {"a": [1]}}
    )


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_foreign_objects_are_inert_unless_allowed(tmp_path):
    state = {"trap": MakesAFolder(str(tmp_path / "ran")), "args": argparse.Namespace(lr=0.1)}
    torch.save(state, tmp_path / "a.pt")
    found = sw.read(tmp_path / "a.pt")
    assert found["trap"] == sw.Foreign("call", "posix", "mkdir", {"args": (state["trap"].path,)})
    assert found["args"].parts == {"state": {"lr": 0.1}}
    for allow in (["argparse.Namespace"], [argparse.Namespace]):
        assert sw.read(tmp_path / "a.pt", allow=allow)["args"] == state["args"]
    assert not (tmp_path / "ran").exists()
    sw.save({"args": found["args"]}, tmp_path / "b.pt")
    assert torch.load(tmp_path / "b.pt", weights_only=False)["args"] == state["args"]


class Holder:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def test_an_object_never_gets_a_record_for_the_real_thing(tmp_path):
    sw.save({"h": Holder(argparse.Namespace(a=1))}, tmp_path / "a")
    same = Holder(own := argparse.Namespace(a=1))
    sw.load({"h": same}, tmp_path / "a")
    assert same.held is own
    other = Holder(argparse.Namespace(a=2))
    with pytest.raises(sw.UsageError, match=r"h\.held.*allow=\['argparse.Namespace'\]"):
        sw.load({"h": other}, tmp_path / "a")
    sw.load({"h": other}, tmp_path / "a", allow=["argparse.Namespace"])
    assert other.held.a == 1


def test_an_object_array_is_not_built(tmp_path):
    torch.save({"a": np.array([{}], dtype=object)}, tmp_path / "a.pt")
    assert isinstance(sw.read(tmp_path / "a.pt")["a"], sw.Foreign)


def test_errors_have_the_commands_text_and_pickle(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "a.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:200])
    for name, kind in (("none.pt", sw.IoError), ("cut.pt", sw.FormatError)):
        with pytest.raises(kind) as caught:
            sw.read(tmp_path / name)
        assert refusal("inspect", tmp_path / name) == f"shardwright: error: {caught.value}\n"
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(sw.PolicyError, match="renam"):
        sw.read(tmp_path / "a.pt", {"rules": [{"renam": "w"}]})


def cyclic():
    state = []
    state.append(state)
    return state


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: lambda: 0, "not defined at the top"),
        (threading.Lock, "cannot be saved"),
        (cyclic, "holds itself"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(tmp_path, value, cause):
    with pytest.raises(sw.UsageError, match=f"'a.b.*{cause}"):
        sw.save({"a": {"b": value()}}, tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


def test_a_policy_is_a_path_a_name_or_a_dict(tmp_path):
    torch.save({"module.größe😀": torch.ones(2)}, tmp_path / "a.pt")
    (tmp_path / "p.yaml").write_text("rules: [unwrap]")
    rename = {"rules": [{"rename": {"from": "module.größe😀", "to": "größe😀"}}]}
    for policy in (tmp_path / "p.yaml", "unwrap", rename):
        assert list(sw.read(tmp_path / "a.pt", policy)) == ["größe😀"]


def test_diff_takes_states_and_paths(tmp_path):
    first, second = {"w": torch.ones(3), "n": 1}, {"w": torch.tensor([1, 1.5, 1]), "n": 1}
    sw.save(first, tmp_path / "first")
    sw.async_save(second, tmp_path / "second.h5").result()
    assert sw.diff(first, tmp_path / "first") == sw.diff(tmp_path / "first", first) == []
    for pair in ((first, second), (first, tmp_path / "second.h5")):
        assert [difference.name for difference in sw.diff(*pair)] == ["w"]
    (difference,) = sw.diff(tmp_path / "first", tmp_path / "second.h5")
    assert "0.5 at [1]" in difference.description
    assert sw.diff(tmp_path / "first", tmp_path / "second.h5", atol=0.5) == []


def test_numpy_works_without_pytorch(tmp_path):
    torch.save(
        {"w": torch.arange(6.0).view(2, 3), "h": torch.ones(2).bfloat16()}, tmp_path / "a.pt"
    )
    script = """
import sys
sys.modules["torch"] = None
import ml_dtypes, numpy as np, shardwright as sw
state = {"w": np.zeros((3, 2)).T, "h": np.zeros(0, ml_dtypes.bfloat16)}
sw.load(state, "a.pt")
assert sw.read("a.pt")["w"].tolist() == state["w"].tolist()
sw.save({"w": state["w"][::-1].astype(">f4")[:, ::-1], "h": state["h"]}, "b.safetensors")
"""
    run(sys.executable, "-c", script, cwd=tmp_path)
    found = load_file(tmp_path / "b.safetensors")
    assert_bit_equal(found["w"], torch.arange(5.0, -1, -1).view(2, 3))
    assert_bit_equal(found["h"], torch.ones(2).bfloat16())


def test_an_object_gets_what_it_gained_in_training(tmp_path):
    grown = {"rng": torch.ones(2), "seen": {"a": 5, "b": 7}, "replay": [torch.ones(1)] * 2}
    sw.save({"h": Holder(grown)}, tmp_path / "a")
    fresh = Holder({"rng": torch.zeros(2), "seen": {"a": 0}, "replay": []})
    sw.load({"h": fresh}, tmp_path / "a")
    assert repr(fresh.held) == repr(grown)


def test_generators_are_restored_in_place(tmp_path):
    def generators(seed):
        made = torch.Generator().manual_seed(seed), random.Random(seed), np.random.default_rng(seed)
        return dict(enumerate(made))

    def draws(state):
        return torch.rand(1, generator=state[0]).item(), state[1].random(), state[2].random()

    sw.save(generators(1), tmp_path / "a")
    target = generators(2)
    sw.load(dict(target), tmp_path / "a")
    assert draws(target) == draws(generators(1))


def test_forked_workers_can_be_ended_and_finish_their_saves(tmp_path):
    script = """
import multiprocessing, time, numpy, shardwright as sw
fork = multiprocessing.get_context("fork")
preemption = sw.Preemption()
(sleeper := fork.Process(target=time.sleep, args=(600,))).start()
time.sleep(0.2)
sleeper.terminate()
sleeper.join()
state = {"w": numpy.ones(1 << 22)}
sw.async_save(state, "parent")
(saver := fork.Process(target=sw.async_save, args=(state, "child"))).start()
saver.join()
"""
    run(sys.executable, "-c", script, cwd=tmp_path, timeout=30)
    assert sw.diff(tmp_path / "parent", tmp_path / "child") == []


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_storage_reader_refuses_complex_numbers_for_a_real_target(tmp_path, dtype):
    sw.save({"w": torch.ones(4000, dtype=torch.complex64)}, tmp_path / "a")
    target = {"w": torch.zeros(4000, dtype=dtype)}
    with pytest.raises(dcp.CheckpointException, match="cannot be cast"):
        dcp.load(target, storage_reader=sw.StorageReader(tmp_path / "a"))
    assert not target["w"].any()


def test_threads_of_a_lone_process_load_at_once(tmp_path):
    script = """
import concurrent.futures, numpy, shardwright as sw
sw.save({str(i): numpy.ones(40000) for i in range(50)}, "a")
def load(_):
    target = {str(i): numpy.zeros(40000) for i in range(50)}
    sw.load(target, "a")
    assert all(tensor.all() for tensor in target.values())
list(concurrent.futures.ThreadPoolExecutor(8).map(load, range(300)))
"""
    run(sys.executable, "-c", script, cwd=tmp_path)


def test_diff_judges_states_and_files_alike(tmp_path):
    first = {"w": torch.ones(3), "hooks": {}}
    second = {"w": torch.tensor([1, 1, 1.25]), "hooks": collections.OrderedDict()}
    sw.save(first, tmp_path / "first")
    sw.save(second, tmp_path / "second")
    for a in (first, tmp_path / "first"):
        for b in (second, tmp_path / "second"):
            assert [one.name for one in sw.diff(a, b, rtol=0.1)] == ["w"]
            assert sw.diff(a, b, atol=0.25) == []
