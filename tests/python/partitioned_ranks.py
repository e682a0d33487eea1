"""FSDP1 and ZeroRedundancyOptimizer on 4 gloo ranks, whose first few make the smaller jobs."""

import contextlib
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardwright as sw
from harness import assert_same_tensors
from torch_names import fully_shard

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
os.chdir(sys.argv[1])
RANK = dist.get_rank()
GROUPS = {size: dist.new_group(range(size)) for size in (1, 2, 3, 4)}
PAIRS = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, (2, 3))
        self.linear = nn.Linear(5, 18)
        self.gain = nn.Parameter(torch.rand(1))
        self.register_buffer("shift", torch.rand(18))

    def forward(self, x):
        inner = self.conv(x.view(-1, 3, 2, 3)).flatten(1)
        return x + self.gain * self.linear(inner.tanh()) + self.shift


class Model(nn.Module):
    """The root's own parameters lie on both sides of its blocks, and two of them are tied."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__()
        self.embed = nn.Embedding(7, 18)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(18)
        self.head = nn.Linear(18, 7)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def with_adam(model, make=torch.optim.AdamW):
    return {"model": model, "optimizer": make(model.parameters(), lr=0.01)}


def plain(seed):
    return with_adam(Model(seed))


def fsdp1(seed, size, orig, model=None, **how):
    model = FSDP(
        model or Model(seed),
        process_group=how.pop("groups", GROUPS[size]),
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        device_id=torch.device("cpu"),
        use_orig_params=orig,
        **how,
    )
    return with_adam(model)


def zero(seed, size, **how):
    model = nn.parallel.DistributedDataParallel(Model(seed), process_group=GROUPS[size])
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, GROUPS[size], lr=0.01, **how
    )
    return {"model": model, "optimizer": optimizer}


def train(state, steps=2):
    """All ranks see one batch, so that any number of them takes the same steps, to rounding."""
    tokens = torch.arange(7)
    for _ in range(steps):
        state["optimizer"].zero_grad()
        nn.functional.cross_entropy(state["model"](tokens), tokens.flip(0)).backward()
        state["optimizer"].step()
    return state


def tensors_of(state):
    """Those of a plain model and its optimizer, by PyTorch's own means."""
    found = dict(state["model"].state_dict())
    for name, parameter in state["model"].named_parameters():
        found |= {f"{name}.{k}": v for k, v in state["optimizer"].state[parameter].items()}
    return found


def gathered(state, size):
    """The same for FSDP1 and ZeroRedundancyOptimizer."""
    model, optimizer = state["model"], state["optimizer"]
    if isinstance(model, FSDP):
        found = dict(model.state_dict())
        # When it offloads from the CPU to the CPU, PyTorch gives all moments one buffer.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
            by_name = FSDP.optim_state_dict(model, optimizer, group=GROUPS[size])["state"]
    else:
        found, names = dict(model.module.state_dict()), dict(model.module.named_parameters())
        for rank in range(size):
            optimizer.consolidate_state_dict(to=rank)
            if rank == RANK:
                by_name = dict(zip(names, optimizer.state_dict()["state"].values(), strict=True))
    return found | {f"{n}.{k}": v for n, one in by_name.items() for k, v in one.items()}


def in_plain_model(path):
    sw.load(state := plain(9), path, group="alone")
    return state


@contextlib.contextmanager
def without_gathering():
    def refuse(*_, **__):
        raise AssertionError("a gather")

    names = [name for name in dir(dist) if "gather" in name and "object" not in name]
    with pytest.MonkeyPatch.context() as patch:
        for name in (*names, "broadcast", "broadcast_object_list"):
            patch.setattr(dist, name, refuse)
        yield


def makers():
    hybrid = {
        "groups": (PAIRS[RANK // 2], PAIRS[2 + RANK % 2]),
        "sharding_strategy": ShardingStrategy.HYBRID_SHARD,
    }
    unsharded = {"sharding_strategy": ShardingStrategy.NO_SHARD}
    return {
        "flat-2": (2, lambda seed: fsdp1(seed, 2, False)),
        "orig-3": (3, lambda seed: fsdp1(seed, 3, True)),
        "zero-2": (2, lambda seed: zero(seed, 2)),
        "flat-3": (3, lambda seed: fsdp1(seed, 3, False)),
        "zero-3": (3, lambda seed: zero(seed, 3, parameters_as_bucket_view=True)),
        "orig-4": (4, lambda seed: fsdp1(seed, 4, True)),
        "hybrid-4": (4, lambda seed: fsdp1(seed, 4, False, **hybrid)),
        "unsharded-2": (2, lambda seed: fsdp1(seed, 2, True, **unsharded)),
    }


def check_each_resumes_exactly():
    for name, (size, make) in makers().items():
        if size > RANK:
            group = GROUPS[size]
            state = train(make(0))
            with without_gathering():
                sw.save(state, name, group=group)
                assert sw.diff(state, name, group=group) == []
            assert_same_tensors(tensors_of(in_plain_model(name)), gathered(state, size))
            wanted = gathered(train(state), size)
            for target in (make(1), train(make(1), 1)):
                with without_gathering():
                    sw.load(target, name, group=group)
                assert_same_tensors(gathered(train(target), size), wanted)
        dist.barrier()


def check_each_loads_what_the_others_saved():
    names = list(makers())
    for i, (size, make) in enumerate(makers().values()):
        for source in (names[i - 1], names[i - 2]) if size > RANK else ():
            sw.load(target := make(1), source, group=GROUPS[size])
            reference = in_plain_model(source)
            assert_same_tensors(gathered(target, size), tensors_of(reference))
            found, wanted = gathered(train(target), size), tensors_of(train(reference))
            torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)


def check_names_are_the_plain_models():
    tree = sw.read("flat-2")
    assert list(tree["model"]) == list(Model(0).state_dict())
    names = [name for name, _ in Model(0).named_parameters()]
    assert tree["optimizer"]["param_groups"][0]["params"] == names


def check_fsdp2_in_both_directions():
    model = Model(1)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (4,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    sw.load(state := with_adam(model), "flat-3")
    assert sw.diff(state, "flat-3") == []
    # Older FSDP2 has no forward pass on the CPU.
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    state["optimizer"].step()
    sw.save(state, "fsdp2", "dcp")
    sw.load(target := fsdp1(2, 4, False), "fsdp2")
    assert_same_tensors(gathered(target, 4), tensors_of(in_plain_model("fsdp2")))


def check_a_rank_reads_only_its_part():
    def big(orig):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4)))
        if orig is not None:
            return with_adam(FSDP(model, device_id=torch.device("cpu"), use_orig_params=orig))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        return {"model": model, "optimizer": optimizer}

    torch.manual_seed(0)
    state = big(False)
    state["model"](torch.ones(1024)).sum().backward()
    state["optimizer"].step()
    sw.save(state, "big")
    weights = 4 * 4 << 20
    for orig, share in ((False, 3 / 4), (True, 3 / 4), (None, 1 + 2 / 4)):
        report = sw.load(big(orig), "big", read="direct")
        assert share * weights <= report.ranks[RANK].bytes_read <= 1.05 * share * weights


def check_files_that_pytorch_wrote():
    state = train(fsdp1(0, 4, False))
    model, optimizer = state.values()
    wanted = gathered(state, 4)
    whole = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        own = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
    dcp.save(own, checkpoint_id="dcp")
    os.makedirs("by-rank", exist_ok=True)
    torch.save(own, f"by-rank/rank_{RANK}.pt")
    if RANK == 0:
        torch.save(whole, "whole.pt")
    other = train(zero(0, 4))
    other["optimizer"].consolidate_state_dict(to=0)
    if RANK == 0:
        torch.save({key: one.state_dict() for key, one in other.items()}, "consolidated.pt")
    sources = dict.fromkeys(("dcp", "by-rank", "whole.pt"), wanted)
    sources["consolidated.pt"] = gathered(other, 4)
    dist.barrier()
    for path, tensors in sources.items() if RANK < 3 else ():
        for target in (fsdp1(1, 3, False), fsdp1(1, 3, True), zero(1, 3)):
            sw.load(target, path, group=GROUPS[3])
            assert_same_tensors(gathered(target, 3), tensors)


def check_a_load_after_an_evaluation_is_seen():
    """The root keeps its gathered weights after a forward pass that has no backward pass."""
    tokens = torch.arange(7)
    wanted = in_plain_model("flat-2")["model"](tokens)
    for orig in (False, True):
        for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP):
            for grad in (False, True):
                state = fsdp1(1, 4, orig, sharding_strategy=strategy)
                with torch.set_grad_enabled(grad):
                    state["model"](tokens)
                sw.load(state, "flat-2")
                assert torch.equal(state["model"](tokens), wanted)


def check_wrappers_layouts_and_mixed_precision():
    def make(seed, orig):
        model = Model(seed).to(memory_format=torch.channels_last)
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        precision = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
        return fsdp1(seed, 4, orig, model, mixed_precision=precision)

    for orig in (False, True):
        sw.load(state := make(1, orig), "flat-2")
        assert sw.diff(state, "flat-2") == []
        checkpoints = sw.Checkpointer(f"run-{orig}")
        checkpoints.async_save(1, train(state)).result()
        checkpoints.async_save(2, train(state)).result()
        weights = in_plain_model(f"run-{orig}")["model"].state_dict()
        assert_same_tensors(weights, state["model"].state_dict())
        assert checkpoints.resume(target := make(2, orig)) == 2
        assert sw.diff(train(state), train(target)) == []


def check_schedulers_and_groups():
    def make(seed, kind):
        model = Model(seed) if kind == "zero" else fsdp1(seed, 4, True)["model"]
        named = list(model.named_parameters())
        groups = [
            {"params": [p for name, p in named if "bias" in name], "lr": 0.03},
            {"params": [p for name, p in named if "bias" not in name]},
        ]
        optimizer = (
            ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
            if kind == "zero"
            else torch.optim.AdamW(groups, lr=0.01)
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "model": model, "scheduler": scheduler}

    state = train(make(0, "zero"))
    state["scheduler"].step()
    sw.save(state, "scheduled")
    for kind in ("zero", "fsdp1"):
        sw.load(target := make(1, kind), "scheduled")
        assert [group["lr"] for group in target["optimizer"].param_groups] == [0.015, 0.005]
        sw.save(target, kind)
        found, wanted = (sw.read(path)["optimizer"] for path in (kind, "scheduled"))
        assert found["param_groups"] == wanted["param_groups"]
        torch.testing.assert_close(found["state"], wanted["state"], atol=0, rtol=0)


def check_refusals():
    state = train(fsdp1(0, 4, False))
    with pytest.raises(sw.UsageError, match=r"'optimizer'.*put it into the state"):
        sw.save({"optimizer": state["optimizer"]}, "alone")
    with FSDP.summon_full_params(state["model"]), pytest.raises(sw.UsageError, match="summon"):
        sw.load(state, "flat-2")

    # One flat parameter has one count of steps.
    uneven = train(plain(0))
    uneven["optimizer"].state[uneven["model"].norm.bias]["step"] += 1
    sw.save(uneven, "uneven")
    with pytest.raises(sw.MismatchError, match=r"different values of 'step'"):
        sw.load(fsdp1(0, 4, False), "uneven")
    sw.load(target := fsdp1(0, 4, True), "uneven")
    assert sw.diff(target, "uneven") == []

    def halve(module, state_dict, prefix, metadata):
        state_dict[prefix + "weight"] = state_dict[prefix + "weight"].half()

    model = Model(0)
    model.norm._register_state_dict_hook(halve)
    with pytest.raises(sw.UsageError, match="FSDP1 has flattened"):
        sw.save(state := fsdp1(0, 4, False, model), "hooked")
    train(state)  # It has its own parameters back.


for name, check in list(globals().items()):
    if name.startswith("check_") and name.startswith(tuple(sys.argv[2:] or [""])):
        check()
        dist.barrier()
        sys.stdout.write(f"{name} passed\n")
dist.destroy_process_group()
