"""Checks on 4 gloo ranks, in one launch since starting PyTorch is slow. Takes a folder."""

import copy
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors

dist.init_process_group("gloo")
os.chdir(sys.argv[1])
RANK = dist.get_rank()
MESH = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def check_placements():
    whole = torch.randn(7, 5)
    layouts = [
        (MESH, [Shard(0), Shard(1)]),
        (MESH, [Shard(0), Shard(0)]),
        (MESH, [Replicate(), Shard(-1)]),
        (MESH["tp"], [Shard(0)]),
        (init_device_mesh("cpu", (4,)), [Shard(1)]),  # The last rank has nothing.
    ]
    for i, saved_as in enumerate(layouts):
        sw.save({"w": distribute_tensor(whole, *saved_as)}, f"{i}.pt")
        assert_bit_equal(torch.load(f"{i}.pt")["w"], whole)
        target = distribute_tensor(torch.zeros(7, 5), *saved_as)
        sw.load({"w": target}, f"{i}.pt", read="shared" if i % 2 else "direct")
        assert_bit_equal(target.full_tensor(), whole)
    with pytest.raises(sw.UsageError, match=r"'w' has a Partial"):
        sw.save({"w": DTensor.from_local(whole, MESH["tp"], [Partial()])}, "partial")


def cut_right_to_left(whole):
    """The mesh's second dimension cuts the rows first."""
    dp, tp = MESH.get_coordinate()
    spec = DTensorSpec(
        MESH,
        (Shard(0), Shard(0)),
        TensorMeta(whole.shape, whole.stride(), whole.dtype),
        shard_order=(ShardOrderEntry(0, (1, 0)),),
    )
    return DTensor(whole.chunk(2)[tp].chunk(2)[dp].clone(), spec, requires_grad=False)


def check_own_shard_order():
    for rows in (8, 7):
        whole = torch.randn(rows, 2)
        own, usual = cut_right_to_left(whole), distribute_tensor(whole, MESH, [Shard(0), Shard(0)])
        assert_bit_equal(own.full_tensor(), whole)
        sw.save({"usual": usual, "own": own}, path := f"order-{rows}.pt")
        assert_same_tensors(torch.load(path), {"usual": whole, "own": whole})
        assert sw.diff({"usual": own, "own": usual}, path) == []
        for device in ("cpu", "meta"):
            blank = cut_right_to_left(torch.zeros(rows, 2, device=device))
            model = nn.ParameterDict({"own": nn.Parameter(blank)})
            sw.load(model, path, {"unexpected": ["usual"]})
            assert_bit_equal(model["own"].full_tensor(), whole)


def check_layouts_that_dcp_would_misplace():
    whole = torch.randn(8, 2)
    sw.save({"w": whole}, "rows.pt")
    strided = distribute_tensor(whole, MESH, [Replicate(), _StridedShard(0, split_factor=2)])
    with pytest.raises(dcp.CheckpointException, match=r"'w' has .* wrong place"):
        dcp.save({"w": cut_right_to_left(whole)}, storage_writer=sw.StorageWriter("misplaced.pt"))
    for tensor in (cut_right_to_left(whole), strided):
        with pytest.raises(dcp.CheckpointException, match=r"'w' has .* wrong place"):
            dcp.load({"w": tensor}, storage_reader=sw.StorageReader("rows.pt"))
    assert not os.path.exists("misplaced.pt")
    # FSDP over tensor parallelism is strided too, but leaves each rank one box.
    boxed = distribute_tensor(whole * 0, MESH, [_StridedShard(0, split_factor=2), Shard(0)])
    dcp.load({"w": boxed}, storage_reader=sw.StorageReader("rows.pt"))
    dcp.save({"w": boxed}, storage_writer=sw.StorageWriter("boxed.pt"))
    assert_bit_equal(torch.load("boxed.pt")["w"], whole)


def check_listed_shards():
    whole = torch.randn(8)
    part = whole[2 * RANK : 2 * RANK + 2].clone()
    part.global_shape, part.global_offsets = (8,), ((2 * RANK,),)
    part.local_offsets, part.local_sizes = ((0,),), ((2,),)
    sw.save({"w": part}, "listed.pt")
    assert_bit_equal(torch.load("listed.pt")["w"], whole)
    part.global_offsets = ((6 - 2 * RANK,),)
    sw.load({"w": part}, "listed.pt")
    assert_bit_equal(part, whole[6 - 2 * RANK : 8 - 2 * RANK])


def check_hooks_under_fsdp():
    def look(model, _):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: model[0].weight.to_local().clone()).result())
        seen.append(model[1].weight.full_tensor())

    sw.save(source := nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)), "hooked")
    for device in ("cpu", "meta"):
        with torch.device(device):
            target, seen = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)), []
        target.register_load_state_dict_post_hook(look)
        for module in (target[0], target):
            fully_shard(module, mesh=MESH["dp"])
        sw.load(target, "hooked")
        assert_bit_equal(seen[0], source[0].weight.chunk(2)[RANK // 2])
        assert_bit_equal(seen[1], source[1].weight)
        assert_bit_equal(target(torch.ones(3)), source(torch.ones(3)))


class Forwarding:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def check_an_object_that_clears_a_sharded_tensor():
    class Total:
        def __init__(self, whole):
            self.total = distribute_tensor(whole, MESH, [Shard(0), Shard(1)])

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total.zero_().add_(state["total"])

    sw.save({"t": Total(whole := torch.randn(5, 3))}, "total")
    sw.load({"t": (target := Total(torch.ones(5, 3)))}, "total")
    assert_bit_equal(target.total.full_tensor(), whole)


def check_a_wrapped_optimizer_under_fsdp():
    def build(mesh):
        model = fully_shard(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)), mesh=mesh)
        return {"optimizer": Forwarding(torch.optim.AdamW(model.parameters())), "model": model}

    def step(state):
        state["model"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].optimizer.step()
        return {name: p.full_tensor().detach() for name, p in state["model"].named_parameters()}

    step(source := build(init_device_mesh("cpu", (4,))))
    sw.save(source, "wrapped")
    sw.load(target := build(MESH["dp"]), "wrapped")
    assert_same_tensors(step(target), step(source))


def check_ties_in_a_state_dict():
    mesh = init_device_mesh("cpu", (4,))
    for rows in (4, 2):  # Of two rows, two ranks have nothing.
        whole = torch.randn(rows, 3)
        tied = distribute_tensor(torch.zeros(rows, 3), mesh, [Shard(0)])
        target = {"embed": tied.detach(), "head": tied.detach()}
        sw.save({"embed": whole, "head": whole + 1}, f"untied-{rows}")
        with pytest.raises(sw.MismatchError, match="one tensor"):
            sw.load(target, f"untied-{rows}")
        sw.save({"embed": whole, "head": whole.clone()}, f"equal-{rows}")
        sw.load(target, f"equal-{rows}")
        assert_bit_equal(tied.full_tensor(), whole)


def check_strided_shards():
    def parallel(model):
        parallelize_module(model, MESH["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=MESH["dp"])
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def whole(state):
        moments = [held["exp_avg"] for held in state["optimizer"].state.values()]
        tensors = [*state["model"].parameters(), *moments]
        return {i: tensor.full_tensor() for i, tensor in enumerate(tensors)}

    for width in (8, 10):
        plain, other = (nn.Sequential(nn.Linear(3, width), nn.Linear(width, 3)) for _ in range(2))
        source, target = parallel(copy.deepcopy(plain)), parallel(other)
        assert type(other[0].weight.placements[0]).__name__ == "_StridedShard"
        sw.save(source["model"], f"strided-{width}.pt")
        assert_same_tensors(torch.load(f"strided-{width}.pt"), plain.state_dict())
        source["model"](torch.ones(2, 3)).sum().backward()
        source["optimizer"].step()
        sw.save(source, f"strided-{width}")
        sw.load(target, f"strided-{width}")
        assert_same_tensors(whole(target), whole(source))


def check_sharded_tensors():
    def model(dim):
        root = nn.Sequential(nn.Linear(1, 1))
        spec = ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in range(4)])
        root[0].table = None if dim is None else sharded_tensor.rand(spec, 8, 12)
        sw.register_sharded_hooks(root)
        return root

    def gathered(root):
        whole = torch.zeros(8, 12)
        for shard in root[0].table.local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
            whole[row : row + rows, column : column + columns] = shard.tensor
        dist.all_reduce(whole)
        return whole

    source = model(0)
    sw.save(source, "table.pt")
    expected = gathered(source)
    assert_bit_equal(torch.load("table.pt")["0.table"], expected)
    empty, by_pytorch = model(0), model(1)
    empty[0].table = None
    by_pytorch.load_state_dict(torch.load("table.pt"))
    assert_bit_equal(gathered(by_pytorch), expected)
    for target in (model(1), empty, nn.DataParallel(model(1))):
        sw.load(target, "table.pt")
        assert_bit_equal(gathered(getattr(target, "module", target)), expected)


def check_per_rank_state_and_replicas():
    torch.manual_seed(RANK)
    norm = nn.BatchNorm1d(2)
    norm.running_mean += RANK
    report = sw.save({"rng": sw.PerRank(torch.get_rng_state()), "norm": norm}, "rng")
    assert report.differing_buffers == ["norm.running_mean"]
    state = {"rng": sw.PerRank(torch.zeros_like(torch.get_rng_state()))}
    sw.load(state, "rng")
    assert_bit_equal(state["rng"].value, torch.get_rng_state())
    with pytest.raises(sw.Error, match="rng"):
        sw.save({"rng": torch.get_rng_state()}, "unmarked")
    with pytest.raises(sw.Error, match=r"0\.weight"):
        sw.save(nn.Sequential(nn.Linear(2, 2)), "local-names")


def check_one_ranks_failure_reaches_all():
    def fail(*_):
        if RANK == 2:
            raise ZeroDivisionError("only here")

    sw.save(model := nn.Linear(2, 2), "linear")
    for register in (model.register_state_dict_pre_hook, model.register_load_state_dict_pre_hook):
        with (
            register(fail),
            pytest.raises(ZeroDivisionError if RANK == 2 else sw.Error, match="only here"),
        ):
            sw.load(model, "linear")
    sw.load(model, "linear")


def check_groups():
    half = MESH["tp"]
    tensor = distribute_tensor(torch.full([4], RANK // 2), half, [Shard(0)])
    sw.save({"t": tensor}, f"half-{RANK // 2}.pt", group=half.get_group())
    assert torch.load(f"half-{RANK // 2}.pt")["t"].tolist() == [RANK // 2] * 4
    sw.save({"rank": RANK}, f"alone-{RANK}", group="alone")
    assert sw.read(f"alone-{RANK}") == {"rank": RANK}


def check_dcp_adapters():
    whole = torch.randn(6, 4)
    state = {"module.w": distribute_tensor(whole, MESH, [Shard(0), Shard(1)]), "a": [{"n": (1, 2)}]}
    dcp.save(state, storage_writer=sw.StorageWriter("adapted.pt"))
    found = torch.load("adapted.pt")
    assert found.pop("a") == state["a"]
    assert_same_tensors(found, {"module.w": whole})
    half = distribute_tensor(torch.zeros(6, 4).half(), MESH, [Replicate(), Shard(0)])
    target = {"w": half, "a": [{"n": None}]}
    dcp.load(target, storage_reader=sw.StorageReader("adapted.pt", "unwrap"))
    assert_bit_equal(half.full_tensor(), whole.half())
    assert target["a"] == state["a"]


for name, check in list(globals().items()):
    if name.startswith("check_"):
        torch.manual_seed(0)
        check()
        sys.stdout.write(f"{name} passed\n")
dist.destroy_process_group()
