"""Megatron Core's own GPTModel on 2 tensor-parallel CPU ranks. Usage: megatron_ranks.py FOLDER...

In each folder, it takes its shards from `fused`, compares its logits with `FOLDER.logits.pt`,
and saves its state in the legacy layout under `legacy`.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import megatron_on_cpu  # noqa: F401

# isort: split
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

LOCAL_NAMES = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def build(is_llama):
    llama = {
        "num_query_groups": 2,
        "normalization": "RMSNorm",
        "layernorm_epsilon": 1e-6,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
    }
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        ffn_hidden_size=48,
        num_attention_heads=8 if is_llama else 4,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
        **(llama if is_llama else {}),
    )
    spec = get_gpt_layer_local_spec(normalization=config.normalization)
    positions = "rope" if is_llama else "learned_absolute"
    return GPTModel(config, spec, 256, 16, parallel_output=False, position_embedding_type=positions)


def own_part(tensor):
    if not hasattr(tensor, "local_shards"):
        return tensor
    return torch.cat([shard.tensor for shard in tensor.local_shards()])


def check(folder):
    is_llama = json.loads((folder / "config.json").read_text())["model_type"] == "llama"
    model = build(is_llama).eval()
    state = {}
    for name, tensor in torch.load(folder / f"fused/rank_{RANK}.pt", weights_only=False).items():
        for fused, local in LOCAL_NAMES.items():
            name = name.replace(fused, local)
        state[name] = own_part(tensor)
    assert state.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(state, strict=False)
    tokens, expected = torch.load(folder.with_suffix(".logits.pt"))
    count = tokens.shape[1]
    mask = torch.ones(1, 1, count, count).triu(1).bool()
    logits = model(tokens, torch.arange(count)[None], mask)[..., : expected.shape[-1]]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)

    args = argparse.Namespace(
        rank=RANK,
        tensor_model_parallel_size=2,
        num_attention_heads=model.config.num_attention_heads,
        group_query_attention=is_llama,
        num_query_groups=2 if is_llama else 1,
        vocab_size=expected.shape[-1],
    )
    own = folder / f"legacy/iter_0000005/mp_rank_{RANK:02}"
    own.mkdir(parents=True)
    saved = {"args": args, "checkpoint_version": 3.0, "iteration": 5, "model": model.state_dict()}
    torch.save(saved, own / "model_optim_rng.pt")
    (folder / "legacy/latest_checkpointed_iteration.txt").write_text("5")


dist.init_process_group("gloo")
RANK = dist.get_rank()
parallel_state.initialize_model_parallel(2)
for argument in sys.argv[1:]:
    check(Path(argument))
