"""The sources of the rows that compute, and the checks of their results."""

import functools
import json
import math
from pathlib import Path

from shapes import SHAPES, Shapes
from workloads import Workload, write_safetensors, write_zeros

AVERAGED = ["second", "third", "fourth"]
BLOCK = 128
RANK = 16
CHECKED = ["model.layers.0.mlp.up_proj.weight", "model.layers.15.self_attn.k_proj.weight"]


def computed_file(workload: Workload, name: str) -> Path:
    writers = {"float8": write_float8, "model": write_model, "adapter": write_adapter}
    if name in writers:
        return workload.checkpoint(name, writers[name])
    noise = functools.partial(write_safetensors, seed=1 + AVERAGED.index(name))
    return workload.checkpoint(name, write_zeros if workload.name == "tenfold" else noise)


def shapes_of(workload: Workload) -> Shapes:
    return SHAPES[workload.name](workload.scale)


def projections_of(workload: Workload) -> Shapes:
    return {name: shape for name, shape in shapes_of(workload).items() if "_proj" in name}


def write_float8(workload: Workload, path: Path) -> None:
    """As DeepSeek's and Qwen's releases, in which only the projections are quantised."""
    import torch
    from safetensors.torch import load_file, save_file

    path.mkdir()
    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (path / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    projections = projections_of(workload)
    grids = {f"{k}_scale_inv": [-(-n // BLOCK) for n in shape] for k, shape in projections.items()}
    if workload.name == "tenfold":
        others = {name: ("F8_E4M3", 1, shape) for name, shape in projections.items()}
        others |= {name: ("F32", 4, grid) for name, grid in grids.items()}
        write_zeros(workload, path / "model.safetensors", others)
        return
    torch.manual_seed(0)
    tensors = load_file(workload.checkpoint("safetensors"))
    tensors |= {k: (torch.randn(s) * 90).to(torch.float8_e4m3fn) for k, s in projections.items()}
    tensors |= {name: torch.rand(grid) / 1000 for name, grid in grids.items()}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})


def write_model(workload: Workload, path: Path) -> None:
    """The workload as a folder that Transformers loads."""
    shapes = shapes_of(workload)
    vocabulary, hidden = shapes["model.embed_tokens.weight"]
    config = {"model_type": "llama", "dtype": "bfloat16", "tie_word_embeddings": True}
    config |= {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": 4 * hidden}
    config |= {"num_hidden_layers": 16, "num_attention_heads": 4, "num_key_value_heads": 1}
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    (path / "model.safetensors").hardlink_to(workload.checkpoint("safetensors"))


def write_adapter(workload: Workload, path: Path) -> None:
    import torch
    from peft import LoraConfig
    from safetensors.torch import save_file

    projections = projections_of(workload)
    modules = sorted({name.split(".")[-2] for name in projections})
    LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=modules).save_pretrained(str(path))
    torch.manual_seed(0)
    tensors = {}
    for name, (outputs, inputs) in projections.items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) / math.sqrt(inputs)
        tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 100
    save_file(tensors, path / "adapter_model.safetensors", {"format": "pt"})


def check_dequantized(source: Path, result: Path) -> None:
    from safetensors.torch import load_file

    stored, found = load_file(source / "model.safetensors"), load_file(result)
    for name in CHECKED:
        rows, columns = stored[name].shape
        scales = stored[f"{name}_scale_inv"].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        if not found[name].equal((stored[name].float() * scales[:rows, :columns]).bfloat16()):
            raise RuntimeError(f"{name} is dequantised wrongly")


def check_average(sources: list[Path], result: Path) -> None:
    import torch
    from safetensors.torch import load_file

    stored, found = [load_file(source) for source in sources], load_file(result)
    for name in CHECKED:
        total = functools.reduce(torch.add, (one[name].double() for one in stored))
        if not found[name].equal((total / len(sources)).bfloat16()):
            raise RuntimeError(f"{name} is averaged wrongly")
