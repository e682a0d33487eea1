"""Tiny models of each family: as Transformers publishes them, and as Megatron's arguments."""

import json
import math

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(3, 13)[None]

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 50,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500.0,
}
ARGUMENTS = {
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 50,
    "padded_vocab_size": 256,
    "max_position_embeddings": 64,
    "layernorm_epsilon": 1e-6,
    "rotary_base": 500,
    "position_embedding_type": "rope",
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "normalization": "RMSNorm",
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
    "group_query_attention": False,
    "multi_latent_attention": False,
    "num_experts": None,
}
# The heads are wider than the hidden size would make them, as in the real Qwen3.
GROUPED = {"num_key_value_heads": 2, "head_dim": 12}
GROUPED_ARGUMENTS = {"group_query_attention": True, "num_query_groups": 2, "kv_channels": 12}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
YARN = {"factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.7}

# By policy: Transformers' model type and settings, and Megatron's arguments.
FAMILIES = {
    "llama": (
        "llama",
        GROUPED
        | {
            "rope_theta": 5e5,
            "max_position_embeddings": 65536,
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}
            | LLAMA_3,
        },
        GROUPED_ARGUMENTS
        | {"use_rope_scaling": True, "rotary_base": 500000, "max_position_embeddings": 65536},
    ),
    "qwen3": (
        "qwen3",
        GROUPED | {"tie_word_embeddings": True},
        GROUPED_ARGUMENTS | {"qk_layernorm": True, "untie_embeddings_and_output_weights": False},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        GROUPED
        | {
            "num_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 8,
            "norm_topk_prob": True,
        },
        GROUPED_ARGUMENTS
        | {
            "qk_layernorm": True,
            "num_experts": 12,
            "moe_router_topk": 3,
            "moe_ffn_hidden_size": 8,
            "moe_router_pre_softmax": False,
        },
    ),
    "deepseek-v3": (
        "deepseek_v3",
        {
            "num_hidden_layers": 3,
            "num_key_value_heads": 4,
            "max_position_embeddings": 65536,
            "first_k_dense_replace": 1,
            "q_lora_rank": 20,
            "kv_lora_rank": 12,
            "qk_nope_head_dim": 6,
            "qk_rope_head_dim": 8,
            "v_head_dim": 10,
            "rope_scaling": {"rope_type": "yarn", "original_max_position_embeddings": 4096} | YARN,
            "n_routed_experts": 12,
            "num_experts_per_tok": 4,
            "n_group": 3,
            "topk_group": 2,
            "n_shared_experts": 2,
            "moe_intermediate_size": 8,
            "routed_scaling_factor": 2.5,
            "num_nextn_predict_layers": 1,
        },
        {
            "num_layers": 3,
            "max_position_embeddings": 65536,
            "moe_layer_freq": [0, 1, 1],
            "multi_latent_attention": True,
            "qk_layernorm": True,
            "q_lora_rank": 20,
            "kv_lora_rank": 12,
            "qk_head_dim": 6,
            "qk_pos_emb_head_dim": 8,
            "v_head_dim": 10,
            "rope_type": "yarn",
            "rotary_scaling_factor": 16.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
            "num_experts": 12,
            "moe_router_topk": 4,
            "moe_router_num_groups": 3,
            "moe_router_group_topk": 2,
            "moe_shared_expert_intermediate_size": 16,
            "moe_ffn_hidden_size": 8,
            "moe_router_topk_scaling_factor": 2.5,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "mtp_num_layers": 1,
        },
    ),
}

# Less usual models: the family, and what differs in its settings and arguments.
VARIANTS = [
    (
        "qwen3-moe",
        {"norm_topk_prob": False, "mlp_only_layers": [1]},
        {"moe_router_pre_softmax": True, "moe_layer_freq": [1, 0]},
    ),
    (
        "deepseek-v3",
        {"q_lora_rank": None, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
        {
            "q_lora_rank": None,
            "moe_layer_freq": 1,
            "moe_router_num_groups": None,
            "moe_router_group_topk": None,
        },
    ),
    ("deepseek-v3", {"rope_scaling": None}, {"rope_type": "rope", "rotary_scaling_factor": 1.0}),
    (
        "deepseek-v3",
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 16.0,
                "original_max_position_embeddings": 4096,
                "attention_factor": 1 + 0.05 * math.log(16),
            }
        },
        {"mscale": 0.5, "mscale_all_dim": 0.0},
    ),
]


def random_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.3)
    return model


def add_prediction_layer(model, settings, folder):
    """Adds what DeepSeek's files have and Transformers' model lacks. Returns what it computes."""
    last = settings["num_hidden_layers"]
    # A model whose only layer is the new one, with that layer's last norm.
    extra = random_model(
        "deepseek_v3", settings | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    )
    extra.save_pretrained(folder / "extra")
    weights = load_file(folder / "hub/model.safetensors")
    own = {
        name.removeprefix("model.layers.0."): tensor
        for name, tensor in load_file(folder / "extra/model.safetensors").items()
        if name.startswith("model.layers.0.")
    }
    own |= {
        "enorm.weight": torch.randn(32),
        "hnorm.weight": torch.randn(32),
        "eh_proj.weight": torch.randn(32, 64) * 0.3,
        "shared_head.norm.weight": extra.model.norm.weight.data,
        "embed_tokens.weight": weights["model.embed_tokens.weight"].clone(),
        "shared_head.head.weight": weights["lm_head.weight"].clone(),
    }
    weights |= {f"model.layers.{last}.{name}": tensor for name, tensor in own.items()}
    save_file(weights, folder / "hub/model.safetensors", {"format": "pt"})

    halves = {
        "enorm": model.model.embed_tokens(TOKENS[:, 1:]),
        "hnorm": model.model(TOKENS).last_hidden_state[:, :-1],
    }
    normed = [torch.rms_norm(x, [32], own[name + ".weight"], 1e-6) for name, x in halves.items()]
    joined = torch.cat(normed, -1) @ own["eh_proj.weight"].T
    return extra.model(inputs_embeds=joined).last_hidden_state


def publish(family, folder, other_settings=(), other_arguments=()):
    """Writes the model to `hub`, with what megatron_families.py needs beside it."""
    model_type, settings, arguments = FAMILIES[family]
    settings, arguments = settings | dict(other_settings), arguments | dict(other_arguments)
    torch.manual_seed(0)
    model = random_model(model_type, SIZES | settings)
    model.save_pretrained(folder / "hub")
    expected = {"tokens": TOKENS, "logits": model(TOKENS).logits}
    if "mtp_num_layers" in arguments:
        expected["predicted"] = add_prediction_layer(model, SIZES | settings, folder)
    torch.save(expected, folder / "expected.pt")
    (folder / "arguments.json").write_text(json.dumps(ARGUMENTS | arguments))
