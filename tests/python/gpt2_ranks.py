"""One rank of the GPT-2 test. Usage: gpt2_ranks.py train|fsdp|ddp|compiled FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

import shardwright as sw
from harness import assert_same_tensors

TOKENS = torch.arange(24).view(2, 12)


def build(how, device="cpu"):
    config = GPT2Config(vocab_size=53, n_positions=12, n_embd=20, n_layer=2, n_head=2)
    with torch.device(device):
        bare = model = GPT2LMHeadModel(config)
    if how == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    elif how == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        model = torch.compile(model, backend="eager")
    return bare, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def scheduled(state):
    return state | {"scheduler": get_cosine_schedule_with_warmup(state["optimizer"], 4, 20)}


def train(state):
    state["model"](TOKENS, labels=TOKENS).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def gathered(bare, state):
    tensors = dict(bare.state_dict())
    for name, parameter in bare.named_parameters():
        for key, tensor in state["optimizer"].state[parameter].items():
            tensors[f"{name}:{key}"] = tensor
    return {k: t.full_tensor() if isinstance(t, DTensor) else t for k, t in tensors.items()}


def as_dcp_has_it(state):
    return dict(zip(state, get_state_dict(*state.values()), strict=True))


def save(folder):
    torch.manual_seed(0)
    bare, state = build("fsdp")
    train(state)
    train(state)
    sw.save(state, folder / "native")
    sw.save(state, folder / "ours-as-dcp", "dcp")
    dcp.save(as_dcp_has_it(state), checkpoint_id=folder / "by-dcp")
    writer = sw.StorageWriter(folder / "by-writer")
    dcp.async_save(as_dcp_has_it(state), storage_writer=writer).result()
    expected = gathered(bare, state)
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")
    state = scheduled(state)
    state["optimizer"].step()  # With no gradients, this changes nothing.
    state["scheduler"].step()
    sw.Checkpointer(folder / "run").save(2, state)


def resume(how, folder):
    expected = torch.load(folder / "expected.pt")
    for name in ("native", "by-dcp", "by-writer"):
        bare, state = build(how, "meta" if (how, name) == ("fsdp", "native") else "cpu")
        if (how, name) == ("fsdp", "by-dcp"):
            state["model"](TOKENS)  # This leaves the root unsharded.
        assert sw.load(state, folder / name).warnings == []
        assert_same_tensors(gathered(bare, state), expected)
        assert bare.lm_head.weight is bare.transformer.wte.weight
        if how == "fsdp":
            assert sw.diff(state, folder / "native") == []
        if how != "compiled":
            check_next_step(bare, state, expected)
    if how == "fsdp":
        bare, state = build(how)
        checkpoints = sw.Checkpointer(folder / "run")
        assert checkpoints.resume(scheduled(state)) == 2
        assert checkpoints.report.warnings == []
        assert state["optimizer"].param_groups[0]["lr"] == 1e-3 / 4
        assert_same_tensors(gathered(bare, state), expected)
        for reader in (
            dcp.FileSystemReader(folder / "ours-as-dcp"),
            sw.StorageReader(folder / "native"),
        ):
            bare, state = build(how)
            dcp.load(loaded := as_dcp_has_it(state), storage_reader=reader)
            set_state_dict(
                *state.values(),
                model_state_dict=loaded["model"],
                optim_state_dict=loaded["optimizer"],
            )
            assert_same_tensors(gathered(bare, state), expected)


def check_next_step(bare, state, expected):
    """What the forward pass uses is what was loaded, and the optimizer can work with its state."""
    plain = GPT2LMHeadModel(bare.config).eval()
    plain.load_state_dict({name: expected[name] for name in plain.state_dict()})
    assert torch.equal(state["model"].eval()(TOKENS).logits, plain(TOKENS).logits)
    train(state)
    assert gathered(bare, state)["transformer.wte.weight:step"] == 3


if __name__ == "__main__":
    how, folder = sys.argv[1], Path(sys.argv[2])
    if how != "compiled":
        dist.init_process_group("gloo")
    save(folder) if how == "train" else resume(how, folder)
    assert "libmpi" not in Path("/proc/self/maps").read_text()
    if how != "compiled":
        dist.destroy_process_group()
