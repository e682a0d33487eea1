"""The float8 release of DeepSeek-V3 without its payload. Usage: deepseek_release.py FOLDER

It has the real names, shapes and dtypes in 163 sparse files, which take 21 MB of disk.
"""

import json
import math
import sys
from pathlib import Path

FILES, BLOCK = 163, 128
BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
CONFIG = {
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [BLOCK, BLOCK],
    },
}
HIDDEN, EMBEDDING = 7168, [129280, 7168]
ATTENTION = {
    "q_a_proj": [1536, HIDDEN],
    "q_b_proj": [24576, 1536],
    "kv_a_proj_with_mqa": [576, HIDDEN],
    "kv_b_proj": [32768, 512],
    "o_proj": [HIDDEN, 16384],
}


def mlp(module, inner):
    yield f"{module}.gate_proj.weight", "F8_E4M3", [inner, HIDDEN]
    yield f"{module}.up_proj.weight", "F8_E4M3", [inner, HIDDEN]
    yield f"{module}.down_proj.weight", "F8_E4M3", [HIDDEN, inner]


def layer(number):
    for module, shape in ATTENTION.items():
        yield f"self_attn.{module}.weight", "F8_E4M3", shape
    yield "self_attn.q_a_layernorm.weight", "BF16", [1536]
    yield "self_attn.kv_a_layernorm.weight", "BF16", [512]
    yield "input_layernorm.weight", "BF16", [HIDDEN]
    yield "post_attention_layernorm.weight", "BF16", [HIDDEN]
    if number < 3:
        yield from mlp("mlp", 18432)
        return
    yield "mlp.gate.weight", "BF16", [256, HIDDEN]
    yield "mlp.gate.e_score_correction_bias", "F32", [256]
    yield from mlp("mlp.shared_experts", 2048)
    for expert in range(256):
        yield from mlp(f"mlp.experts.{expert}", 2048)
    if number == 61:
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            yield f"{norm}.weight", "BF16", [HIDDEN]
        yield "eh_proj.weight", "BF16", [HIDDEN, 2 * HIDDEN]
        yield "embed_tokens.weight", "BF16", EMBEDDING
        yield "shared_head.head.weight", "BF16", EMBEDDING


def weights():
    yield "model.embed_tokens.weight", "BF16", EMBEDDING
    for number in range(62):
        for name, dtype, shape in layer(number):
            yield f"model.layers.{number}.{name}", dtype, shape
    yield "model.norm.weight", "BF16", [HIDDEN]
    yield "lm_head.weight", "BF16", EMBEDDING


def tensors(shrink=1):
    """With every size but the number of experts divided by `shrink`."""
    for name, dtype, whole in weights():
        shape = [size if size == 256 else size // shrink for size in whole]
        yield name, dtype, shape
        if dtype == "F8_E4M3":
            yield name + "_scale_inv", "F32", [-(-size // BLOCK) for size in shape]


def write(folder, shrink=1):
    listed = list(tensors(shrink))
    places = {}
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        file_name = f"model-{number + 1:05}-of-{FILES:06}.safetensors"
        first, last = (len(listed) * n // FILES for n in (number, number + 1))
        header, end = {}, 0
        for name, dtype, shape in sorted(listed[first:last], key=lambda one: -BYTES[one[1]]):
            begin, end = end, end + math.prod(shape) * BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
            places[name] = file_name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file_name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": EMBEDDING[0] // shrink}))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
