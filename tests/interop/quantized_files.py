"""Makes quantised checkpoints, and works out their values with plain PyTorch arithmetic."""

import json

import torch
from safetensors.torch import save_file

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def codes_of(*shape, dtype=torch.float8_e4m3fn):
    """Any code but NaN and infinity."""
    codes = torch.randint(0, 256, shape, dtype=torch.uint8)
    return codes.where(codes.view(dtype).float().isfinite(), 0).view(dtype)


def scales_of(shape, block):
    grid = [*shape[:-2], *(-(-size // b) for size, b in zip(shape[-2:], block, strict=True))]
    return torch.rand(grid) / 1000 + 1e-5


def multiplied(codes, scales, block):
    """In float32."""
    spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]


def write_folder(folder, tensors, quantization=FP8, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization is not None:
        settings["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **settings}, indent=2))
    return folder


def write_blocks(folder, shapes, block=(128, 128)):
    """Writes a weight of each shape, by name, and returns their values in float32."""
    tensors, values = {}, {}
    for name, shape in shapes.items():
        codes, scales = codes_of(*shape), scales_of(shape, block)
        tensors |= {name: codes, f"{name}_scale_inv": scales}
        values[name] = multiplied(codes, scales, block)
    write_folder(folder, tensors, FP8 | {"weight_block_size": block})
    return values


def as_dtype(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}
