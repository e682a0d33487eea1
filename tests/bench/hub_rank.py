"""One gloo rank of hub_models.py. Its argument is a JSON object."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from hub_models import LOAD, PEERS, SAVE
from rank_meter import crc_of, measure, return_free_memory, tell

MODEL = transformers.Qwen3MoeForCausalLM


def make(folder: Path, scale: int) -> None:
    """1.3 billion parameters at full scale, in 12 layers of 64 experts."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=32768 // scale,
        hidden_size=1024 // scale,
        moe_intermediate_size=512 // scale,
        num_hidden_layers=12 if scale == 1 else 2,
        num_experts=64,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    with torch.device("meta"):
        model = MODEL(config).to(torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().view(torch.int16).random_(0, 1 << 14)
    model.save_pretrained(folder)


def sharded(model: Any, mesh: Any) -> Any:
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def on_meta(folder: Path, mesh: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return sharded(transformers.AutoModelForCausalLM.from_config(config), mesh)


def with_shardwright(folder: Path, mesh: Any) -> tuple[Any, dict[str, float]]:
    cost = sw.load(model := on_meta(folder, mesh), folder).own
    return model, {"read": cost.bytes_read / cost.bytes_needed}


def whole_then_sharded(folder: Path, mesh: Any) -> tuple[Any, dict[str, float]]:
    return sharded(MODEL.from_pretrained(folder), mesh), {}


def sharded_by_transformers(folder: Path, mesh: Any) -> tuple[Any, dict[str, float]]:
    how = transformers.distributed.DistributedConfig(fsdp_size=mesh.size())
    return MODEL.from_pretrained(folder, distributed_config=how), {}


def with_dcp(folder: Path, mesh: Any) -> tuple[Any, dict[str, float]]:
    """DCP knows no conversion, so it gets views of this rank's experts under the file's names."""
    model = on_meta(folder, mesh).to_empty(device="cpu")
    state = model.state_dict()
    for name in [name for name in state if ".experts." in name]:
        owner, _, kind = name.rpartition(".")
        own = state.pop(name).to_local()
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for number, expert in enumerate(own, start=len(own) * dist.get_rank()):
            for part, view in zip(parts, expert.chunk(len(parts)), strict=True):
                state[f"{owner}.{number}.{part}.weight"] = view
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    return model, {}


LOADS = dict(
    zip(
        (LOAD, *PEERS),
        (with_shardwright, whole_then_sharded, sharded_by_transformers, with_dcp),
        strict=True,
    )
)


def main(folder: Path, scale: int, contenders: list[str], rounds: int) -> None:
    dist.init_process_group("gloo")
    transformers.logging.disable_progress_bar()
    if not folder.exists() and dist.get_rank() == 0:
        make(folder, scale)
    dist.barrier()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    own = sum(parameter.to_local().nbytes for parameter in on_meta(folder, mesh).parameters())
    for who in contenders * rounds:
        return_free_memory()
        (model, more), figures = measure(partial(LOADS[who], folder, mesh), new=own)
        shards = [tensor.to_local() for _, tensor in sorted(model.named_parameters())]
        tell(who, figures | more | {"crc": crc_of(shards), "new": own})
        if who == LOAD:
            if dist.get_rank() == 0:
                shutil.rmtree(folder.with_name("export"), ignore_errors=True)
            return_free_memory()
            tell(SAVE, measure(partial(sw.save, model, folder.with_name("export"), "hf"))[1])
        del model, shards
    dist.destroy_process_group()


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    main(**request | {"folder": Path(request["folder"])})
