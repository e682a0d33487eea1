"""Every kind of tensor is either honoured or refused by name, in every call that takes one."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors
from torch_names import needs_pytorch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class ScaledTensor(torch.Tensor):
    pass


class SlottedTensor(torch.Tensor):
    __slots__ = ("scale",)


class ScaledArray(np.ndarray):
    pass


class LaysItselfOut:
    def __create_write_items__(self, name, value):
        return []


class TensorThatLaysItselfOut(LaysItselfOut, torch.Tensor):
    pass


def marked(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def listing(local, shape, *shards):
    """A CheckpointableTensor. Each shard is a global offset, a local offset and a size."""
    offsets, local_offsets, sizes = zip(*shards, strict=True)
    return marked(
        local,
        global_shape=shape,
        global_offsets=offsets,
        local_offsets=local_offsets,
        local_sizes=sizes,
    )


REFUSED = {
    "masked elements": lambda: np.ma.array(np.ones(4, "f4"), mask=[0, 1, 0, 0]),
    r"ScaledArray.*\(scale\)": lambda: marked(np.ones(4, "f4").view(ScaledArray), scale=2),
    r"ScaledTensor.*\(scale\)": lambda: marked(torch.ones(4).as_subclass(ScaledTensor), scale=2),
    r"SlottedTensor.*\(scale\)": lambda: marked(torch.ones(4).as_subclass(SlottedTensor), scale=2),
    "a LaysItselfOut.*layout": LaysItselfOut,
    "TensorThatLaysItselfOut.*layout": lambda: torch.ones(4).as_subclass(TensorThatLaysItselfOut),
    "MaskedTensor": lambda: torch.masked.masked_tensor(torch.ones(4), torch.ones(4) > 0),
    "NestedTensor": lambda: torch.nested.nested_tensor([torch.ones(4)], layout=torch.jagged),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(4)]),
    "sparse": lambda: torch.ones(4).to_sparse(),
    "lazy module": nn.UninitializedParameter,
    "ZeRO stage 3": lambda: marked(nn.Parameter(torch.ones(0)), ds_numel=4),
    "outside": lambda: listing(torch.ones(2), (4,), ((0,), (1,), (2,))),
    "each dimension": lambda: listing(torch.ones(4), (2, 2), ((0, 0), (0,), (2, 2))),
}


@pytest.fixture
def four(tmp_path):
    sw.save({"a": {"w": torch.arange(4.0)}}, tmp_path / "four")
    return tmp_path / "four"


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_more_than_its_elements_is_refused_by_name(four, tmp_path, cause):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = {"a": {"w": REFUSED[cause]()}}
    for call in (
        lambda: sw.save(state, tmp_path / "out"),
        lambda: sw.async_save(state, tmp_path / "out"),
        lambda: sw.load(state, four),
        lambda: sw.diff(state, four),
    ):
        with pytest.raises(sw.UsageError, match=rf"'a\.w' .*{cause}"):
            call()
    assert list(tmp_path.iterdir()) == [four]


def test_the_dcp_adapters_refuse_them_too(four, tmp_path):
    scaled = {"a": {"w": REFUSED[r"ScaledTensor.*\(scale\)"]()}}
    masked = {"a": {"w": REFUSED["masked elements"]()}}
    for state, cause in ((scaled, "scale"), (masked, "masked")):
        with pytest.raises(dcp.CheckpointException, match=rf"'a\.w' .*{cause}"):
            dcp.save(state, storage_writer=sw.StorageWriter(tmp_path / "out"))
    with pytest.raises(dcp.CheckpointException, match=r"'a\.w' .*scale"):
        dcp.load(scaled, storage_reader=sw.StorageReader(four))
    assert list(tmp_path.iterdir()) == [four]


def test_what_is_only_its_elements_is_accepted(four, tmp_path):
    class Tagged(nn.Parameter):
        pass

    for i, value in enumerate(
        [
            np.ma.array(np.ones(4, "f4"), mask=False),
            np.memmap(tmp_path / "mapped", "f4", "w+", shape=4),
            np.ones(4, "f4").view(ScaledArray),
            torch.ones(4).as_subclass(ScaledTensor),
            marked(torch.ones(4), note="mine", global_shape=(8,)),
            marked(Tagged(torch.ones(4)), note="mine"),
            marked(nn.Parameter(torch.ones(4)), ds_numel=4),
        ]
    ):
        sw.load({"a": {"w": value}}, four)
        assert value.tolist() == [0, 1, 2, 3]
        sw.save({"a": {"w": value}}, tmp_path / f"{i}.pt")
        assert sw.diff(four, tmp_path / f"{i}.pt") == []


def test_lazy_bits_and_byte_orders_are_saved_by_value_and_refused_as_targets(tmp_path):
    values = torch.tensor([1 + 2j, 3 - 4j])
    kinds = {
        "conjugate": (values.conj(), torch.tensor([1 - 2j, 3 + 4j])),
        "negated": (values.conj().imag, torch.tensor([-2.0, 4.0])),
        "byte-swapped": (np.array([1, 2], ">f4"), torch.tensor([1.0, 2.0])),
        "reversed": (np.array([1, 2], "f4")[::-1], torch.tensor([2.0, 1.0])),
    }
    for cause, (value, expected) in kinds.items():
        sw.save({"w": value}, tmp_path / cause)
        assert_bit_equal(sw.read(tmp_path / cause, library="torch")["w"], expected)
        assert sw.diff({"w": value}, {"w": expected}) == []
        with pytest.raises(sw.UsageError, match=f"'w' .*{cause}"):
            sw.load({"w": value}, tmp_path / cause)


@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (2, 1), (2, 4)])
def test_a_target_whose_elements_share_memory_is_refused(tmp_path, strides):
    sw.save({"w": torch.randn(3, 3)}, tmp_path / "a")
    memory = torch.zeros(20)
    target = {"w": memory.as_strided((3, 3), strides)}
    with pytest.raises(sw.UsageError, match='"w": its elements share memory'):
        sw.load(target, tmp_path / "a")
    with pytest.raises(dcp.CheckpointException, match='"w": its elements share memory'):
        dcp.load(target, storage_reader=sw.StorageReader(tmp_path / "a"))
    assert not memory.any()


def test_interleaved_strides_that_never_meet_are_filled(tmp_path):
    sw.save(saved := {"w": torch.randn(3, 2)}, tmp_path / "a")
    sw.load(target := {"w": torch.zeros(8).as_strided((3, 2), (2, 3))}, tmp_path / "a")
    assert_same_tensors(target, saved)


OVERLAPS = {
    "transposed": lambda m: {"a": m, "b": m.t()},
    "a flat buffer and its rows": lambda m: {"a": m.view(-1), "b": m[1], "c": m[2]},
    "a shared column": lambda m: {"a": m[:, :2], "b": m[:, 1:]},
    "around the end of a row": lambda m: {"a": m[:, :1], "b": m.as_strided((2, 2), (3, 1), 2)},
    "a shard": lambda m: {"a": m, "b": sw.Sharded(m[0], (3,), (0,))},
}


@pytest.mark.parametrize("kind", OVERLAPS)
def test_targets_that_overlap_must_agree_in_the_file(tmp_path, kind):
    views = OVERLAPS[kind]
    source, other, target = torch.randn(3, 3), torch.randn(3, 3), torch.zeros(3, 3)
    sw.save(views(source), tmp_path / "same")
    sw.load(views(target), tmp_path / "same")
    assert sw.diff(views(target), views(source)) == []
    sw.save(views(source) | {"b": views(other)["b"]}, tmp_path / "differing")
    with pytest.raises(sw.MismatchError, match=r"(?s)shares memory.*partly overwritten"):
        sw.load(views(target), tmp_path / "differing")


@needs_pytorch("2.16", "CheckpointableTensor")
def test_a_tensor_that_lists_its_shards_agrees_with_dcp(tmp_path):
    whole = torch.randn(5, 2)

    def padded(local):  # Rows 3 and 4, a row of padding, and rows 0 to 2.
        shards = ((3, 0), (0, 0), (2, 2)), ((0, 0), (3, 0), (3, 2)), ((5, 0), (6, 0), (0, 2))
        return listing(local, (5, 2), *shards)

    local = torch.cat([whole[3:], torch.zeros(1, 2), whole[:3]])
    state = {"w": padded(local.clone())}
    sw.save(state, tmp_path / "ours.pt")
    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    dcp.save(state, storage_writer=sw.StorageWriter(tmp_path / "adapted.pt"))
    for name in ("ours.pt", "theirs", "adapted.pt"):
        assert_bit_equal(sw.read(tmp_path / name)["w"], whole)
        assert sw.diff(state, tmp_path / name) == []
    ours, adapted = ({"w": padded(torch.zeros(6, 2))} for _ in range(2))
    sw.load(ours, tmp_path / "theirs")
    dcp.load(adapted, storage_reader=sw.StorageReader(tmp_path / "ours.pt"))
    models = [nn.Module(), nn.Module()]
    for model, device in zip(models, ("cpu", "meta"), strict=True):
        model.w = padded(nn.Parameter(torch.zeros(6, 2, device=device)))
        sw.load(model, tmp_path / "theirs")
    for loaded in (ours["w"], adapted["w"], *(model.w for model in models)):
        assert_bit_equal(loaded, local)


def test_a_fresh_optimizer_gets_the_shards_that_its_parameter_lists(tmp_path):
    def training(parameter):
        model = nn.ParameterDict({"w": parameter})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    source = training(whole := nn.Parameter(torch.randn(4)))
    whole.grad = torch.randn(4)
    source["optimizer"].step()
    sw.save(source, tmp_path / "a")
    target = training(part := listing(nn.Parameter(torch.zeros(2)), (4,), ((2,), (0,), (2,))))
    sw.load(target, tmp_path / "a")
    assert_bit_equal(part, whole[2:])
    moments = target["optimizer"].state[part]["exp_avg"]
    assert_bit_equal(moments, source["optimizer"].state[whole]["exp_avg"][2:])
