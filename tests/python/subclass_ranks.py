"""Tensor subclasses inside DTensors on 4 gloo ranks, whose first few make the smaller jobs."""

import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torchao import optim as low_bit
from torchao import quantization as ao
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.prototype.quantized_training import int8_weight_only_quantized_training

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors

warnings.simplefilter("ignore")
torch.compiler.set_stance("force_eager")
dist.init_process_group("gloo")
os.chdir(sys.argv[1])
RANK = dist.get_rank()
GROUPS = {size: dist.new_group(range(size)) for size in (1, 2, 3, 4)}
MESHES = {n: DeviceMesh.from_group(group, "cpu") for n, group in GROUPS.items() if n > RANK}
SQUARE = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))


def on(size):
    """A loop that runs once on the ranks of a job of that size, and then waits for them."""
    if size > RANK:
        yield GROUPS[size]
    dist.barrier()


def mlp(seed, device="cpu"):
    """On 4 ranks, the second weight's shards are too small for torchao to quantise their state."""
    torch.manual_seed(seed)
    with torch.device(device):
        return nn.Sequential(nn.Linear(256, 192), nn.Tanh(), nn.Linear(192, 48, bias=False))


def float8(seed, device="cpu"):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(mlp(seed, device), config=config)


def trainer(model, mesh, optimizer, **how):
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.01, **how)}


def train(state, steps=2):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        x = torch.linspace(-1, 1, 16 * state["model"][0].in_features).view(16, -1)
        state["model"](x).square().sum().backward()
        state["optimizer"].step()
    return state


def inner(tensor, name=""):
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: tensor.detach().clone()}
    parts = tensor.detach().__tensor_flatten__()[0]
    return {k: v for p in parts for k, v in inner(getattr(tensor, p), f"{name}.{p}").items()}


def tensors_of(state):
    found = {}
    for name, parameter in state["model"].named_parameters():
        own = {"": parameter, **state["optimizer"].state[parameter]}
        found |= {f"{name}.{key}": tensor for key, tensor in own.items()}
    return found


def local_bits(state):
    return {k: v for name, one in tensors_of(state).items() for k, v in inner(one, name).items()}


def values(state):
    """The whole tensors in float32, by each class's own dequantisation."""
    found = {}
    for name, tensor in tensors_of(state).items():
        local = tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()
        plain = local.dequantize().view(local.shape) if hasattr(local, "scale") else local + 0
        if isinstance(tensor, DTensor):
            form = {"shape": tensor.shape, "stride": tensor.stride()}
            plain = DTensor.from_local(plain, tensor.device_mesh, tensor.placements, **form)
        found[name] = plain.full_tensor() if isinstance(plain, DTensor) else plain
    return found


def from_rank_0(value):
    dist.broadcast_object_list(box := [value], src=0)
    return box[0]


def check_low_bit_optimizers_resume_and_reshard():
    for optimizer in (low_bit.AdamW8bit, low_bit.AdamW4bit, low_bit.AdamWFp8):
        path, wanted = optimizer.__name__, None
        for group in on(2):
            state = train(trainer(mlp(0), MESHES[2], optimizer))
            sw.async_save(state, path, group=group).result()
            assert sw.diff(state, path, group=group) == []
            wanted = values(state)
            train(state)
            for steps_before in (0, 1):
                target = train(trainer(mlp(1), MESHES[2], optimizer), steps_before)
                sw.load(target, path, group=group)
                assert_same_tensors(local_bits(train(target)), local_bits(state))
        wanted = from_rank_0(wanted)
        for size, mesh in ((3, MESHES.get(3)), (1, None), (4, MESHES[4]), (4, SQUARE)):
            for group in on(size):
                sw.load(target := trainer(mlp(1, "meta"), mesh, optimizer), path, group=group)
                assert_same_tensors(values(target), wanted)
                assert sw.diff(target, path, group=group) == []
                sw.save(train(target), f"{path}-again", "dcp", group=group, overwrite=True)
                again = trainer(mlp(2), None, optimizer)
                sw.load(again, f"{path}-again", group="alone")
                assert_same_tensors(values(again), values(target))


def check_a_shard_that_cuts_a_block_is_refused():
    def make(mesh):
        return trainer(nn.Sequential(nn.Linear(96, 128, bias=False)), mesh, low_bit.AdamW8bit)

    for group in on(2):
        sw.save(train(make(MESHES[2])), "blocks", group=group)
    for group in on(3):
        before = inner((target := make(MESHES[3]))["model"][0].weight)
        with pytest.raises(sw.MismatchError, match=r"0\.weight\.exp_avg.*blocks"):
            sw.load(target, "blocks", group=group)
        assert_same_tensors(inner(target["model"][0].weight), before)


def check_uneven_shards():
    """torchao decides on each rank whether to quantise, so one tensor may be of two classes."""

    def make(seed, mesh):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(128, 65), nn.Linear(65, 4096), nn.Linear(4096, 1))
        return trainer(model, mesh, low_bit.AdamW8bit)

    for group in on(2):
        state = train(make(0, MESHES[2]))
        kinds = [type(tensors_of(state)[f"{i}.weight.exp_avg"].to_local()) for i in (0, 2)]
        assert [kind is torch.Tensor for kind in kinds] == [RANK == 0, RANK == 1]
        sw.save(state, "uneven", group=group)
        train(state)
        for steps_before in (0, 1):
            sw.load(target := train(make(1, MESHES[2]), steps_before), "uneven", group=group)
            assert sw.diff(target, "uneven", group=group) == []
            assert_same_tensors(local_bits(train(target)), local_bits(state))
    with pytest.raises(sw.MismatchError, match=r"0\.weight\.exp_avg"):
        sw.load(make(1, MESHES[4]), "uneven")


def check_float8_all_gather():
    def step(state):
        train(state, 1)
        precompute_float8_dynamic_scale_for_fsdp(state["model"])
        return state

    wanted = None
    for group in on(2):
        state = step(step(trainer(float8(0), MESHES[2], torch.optim.AdamW)))
        sw.save(state, "float8", group=group)
        theirs = dict(zip(state, get_state_dict(*state.values()), strict=True))
        dcp.save(theirs, checkpoint_id="float8-dcp", process_group=group)
        wanted = values(state)
        step(state)
        for path in ("float8", "float8-dcp"):
            on_meta = trainer(float8(1, "meta"), MESHES[2], torch.optim.AdamW)
            for target in (on_meta, step(trainer(float8(1), MESHES[2], torch.optim.AdamW))):
                sw.load(target, path, group=group)
                assert_same_tensors(local_bits(step(target)), local_bits(state))
    wanted = from_rank_0(wanted)
    for path in ("float8", "float8-dcp"):
        for size, make in ((3, float8), (4, mlp), (1, mlp)):
            for group in on(size):
                target = trainer(make(1), MESHES[size] if size > 1 else None, torch.optim.AdamW)
                sw.load(target, path, group=group)
                assert_same_tensors(values(target), wanted)


def check_int8_training_under_fsdp2():
    def make(seed, mesh, device="cpu"):
        ao.quantize_(model := mlp(seed, device), int8_weight_only_quantized_training())
        return trainer(model, mesh, torch.optim.Adam)

    wanted = None
    for group in on(2):
        sw.save(state := train(make(0, MESHES[2])), "int8", group=group)
        wanted = values(state)
    wanted = from_rank_0(wanted)
    for size, device in ((3, "cpu"), (4, "meta"), (1, "cpu")):
        for group in on(size):
            sw.load(
                target := make(1, MESHES[size] if size > 1 else None, device), "int8", group=group
            )
            assert_same_tensors(values(target), wanted)
            train(target)


def quantised(seed, config, mesh=None, placements=()):
    torch.manual_seed(seed)
    ao.quantize_(layer := nn.Linear(192, 50, bias=False), config)
    whole = local = layer.weight.detach()
    if mesh is None:
        return whole
    for mesh_dim, placement in enumerate(placements):
        if placement.is_shard():
            size = -(-local.shape[placement.dim] // mesh.size(mesh_dim))
            start = size * mesh.get_local_rank(mesh_dim)
            end = min(start + size, local.shape[placement.dim])
            local = torch.ops.aten.slice.Tensor(local, placement.dim, start, end)
    spec = DTensor.from_local(
        torch.empty(local.shape), mesh, placements, shape=(50, 192), stride=(192, 1)
    )
    return DTensor(local, spec._spec, requires_grad=False)


def check_quantised_weights_reshard_between_their_blocks():
    groups = ao.PerGroup(16)
    configs = [
        ao.Int8WeightOnlyConfig(granularity=groups),
        ao.IntxWeightOnlyConfig(torch.int4, groups),
    ]
    layouts = [
        (3, MESHES.get(3), [Shard(0)]),
        (3, MESHES.get(3), [Shard(1)]),
        (4, SQUARE, [Shard(0), Shard(1)]),
        (4, SQUARE, [Replicate(), Shard(0)]),
        (1, None, ()),
    ]
    by_rows = [
        (config, layouts[::3])
        for config in (ao.Int8WeightOnlyConfig(), ao.Float8WeightOnlyConfig())
    ]
    for config, some in [(config, layouts) for config in configs] + by_rows:
        for group in on(2):
            state = {"w": quantised(0, config, MESHES[2], [Shard(0)])}
            sw.save(state, "w", group=group, overwrite=True)
        for size, *layout in some:
            for group in on(size):
                sw.load({"w": (target := quantised(1, config, *layout))}, "w", group=group)
                assert_same_tensors(inner(target), inner(quantised(0, config, *layout)))
                sw.save({"w": target}, "w.pt", group=group, overwrite=True)
                assert sw.diff({"w": quantised(0, config)}, "w.pt", group="alone") == []


def check_shards_within_a_block_resume_only_as_they_were_cut():
    def make(seed, config, mesh, dim):
        """Each rank has quantised its own shard, so their scales differ."""
        layer = nn.Linear(1, 1, bias=False)
        weight = quantised(seed, config, mesh, [Shard(dim)])
        ao.quantize_(own := nn.Linear(*weight._local_tensor.shape[::-1], bias=False), config)
        own.weight.scale *= RANK + seed + 1
        local = DTensor(own.weight.detach(), weight._spec, requires_grad=False)
        layer._parameters["weight"] = local
        return layer

    by_tensor = ao.Int8WeightOnlyConfig(granularity=ao.PerTensor())
    for config, dim in ((ao.Int8WeightOnlyConfig(), 1), (by_tensor, 0)):
        for group in on(3):
            sw.save(model := make(0, config, MESHES[3], dim), "cut", group=group, overwrite=True)
            for as_target in (lambda one: one, lambda one: {"weight": one.weight}):
                sw.load(as_target(target := make(1, config, MESHES[3], dim)), "cut", group=group)
                assert_same_tensors(inner(target.weight), inner(model.weight))
        for size in (2, 4):
            for group in on(size):
                with pytest.raises(sw.MismatchError, match='"weight" is'):
                    sw.load(make(1, config, MESHES[size], dim), "cut", group=group)
        with pytest.raises(sw.MismatchError, match='"weight" is'):
            sw.load({"weight": quantised(0, config)}, "cut")


def check_torch_save_into_shards():
    config = ao.Int8WeightOnlyConfig()
    if RANK == 0:
        torch.save({"w": quantised(0, config)}, "pickled.pt")
    dist.barrier()
    sw.load({"w": (target := quantised(1, config, MESHES[4], [Shard(0)]))}, "pickled.pt")
    assert_same_tensors(inner(target), inner(quantised(0, config, MESHES[4], [Shard(0)])))


def check_an_object_that_holds_pytorchs_state_dicts():
    class Both:
        def __init__(self, state):
            self.state = state

        def state_dict(self):
            return dict(zip(self.state, get_state_dict(*self.state.values()), strict=True))

        def load_state_dict(self, loaded):
            how = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
            set_state_dict(*self.state.values(), **how)

    state = train(trainer(float8(0), SQUARE, low_bit.AdamW8bit))
    sw.save({"both": Both(state)}, "both")
    sw.load({"both": Both(target := trainer(float8(1), SQUARE, low_bit.AdamW8bit))}, "both")
    assert_same_tensors(local_bits(train(target)), local_bits(train(state)))


def check_zero_redundancy_takes_subclasses_and_fsdp1_refuses_them():
    def zero(seed, size):
        how = {"optimizer_class": low_bit.AdamW8bit, "process_group": GROUPS[size]}
        return trainer(mlp(seed), None, ZeroRedundancyOptimizer, **how)

    for group in on(2):
        sw.save(train(zero(0, 2)), "zero", group=group)
    sw.load(target := zero(1, 4), "zero")
    sw.load(reference := trainer(mlp(1), None, low_bit.AdamW8bit), "zero")
    assert sw.diff(train(target), train(reference)) == []
    assert_bit_equal(target["model"][0].weight, reference["model"][0].weight)

    model = FullyShardedDataParallel(mlp(0), device_id=torch.device("cpu"))
    with pytest.raises(sw.MismatchError, match=r"exp_avg.*flattened"):
        sw.load(trainer(model, None, low_bit.AdamW8bit), "zero")


for name, check in list(globals().items()):
    if name.startswith("check_") and name.startswith(tuple(sys.argv[2:] or [""])):
        check()
        dist.barrier()
        sys.stdout.write(f"{name} passed\n")
dist.destroy_process_group()
