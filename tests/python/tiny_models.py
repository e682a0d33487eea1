"""Builds any type of Transformers model in a tiny size, and checks it against Transformers."""

import copy
import dataclasses
import inspect

import torch
import transformers
from safetensors.torch import load_file

import shardwright as sw
from harness import assert_same_tensors

MOST_PARAMETERS = 12_000_000
# What the configurations call each size. No two sizes that a conversion could confuse are equal.
SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim input_embedding_size output_embedding_size attention_hidden_size "
    "out_hidden_size projection_dim lru_width cross_attention_hidden_size d_embed",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size feed_forward_size intermediate_size_mlp dense_intermediate_size mlp_dim "
    "hidden_dim prefix_dense_intermediate_size",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size",
    16: "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input",
    8: "head_dim d_kv d_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim "
    "attention_head_size global_head_dim linear_key_head_dim linear_value_head_dim swa_head_dim "
    "mamba_d_state state_size ssm_state_size index_head_dim mamba_chunk_size chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads rotary_dim index_n_heads zero_expert_num",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups",
}
DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_decoder_layers num_encoder_layers"
)
VOCABULARY = 160
# These get a size although their default is None.
UNSET = {name for words in SIZES.values() for name in words.split() if "expert" in name}
UNSET |= {"vocab_size", "num_key_value_heads"}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
}
# By the type of a configuration, what the sizes above leave in conflict.
EXTRAS = {
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "kimi_linear": HYBRID,
    "bailing_hybrid": HYBRID | {"head_dim": 8, "partial_rotary_factor": 1.0},
    **{name: {"unpadded_vocab_size": 150} for name in ("inkling2_text", "inkling2_loop_text")},
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text"], SECTIONS),
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | HYBRID,
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32},
    "ernie4_5_vl_moe_text": SECTIONS | {"moe_intermediate_size": [24, 12]},
    "esm": {"pad_token_id": 1, "mask_token_id": 2, "position_embedding_type": "rotary"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_moe_text": {"head_dim": 16} | SECTIONS,
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "roc_bert": {"shape_vocab_size": 16, "pronunciation_vocab_size": 16},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": 4, "hidden_size": 256, "embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "num_hidden_layers": 6,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zaya": {"num_experts_per_tok": 1},
}
TOKENS = torch.arange(5, 13).view(1, 8)


def _settings(kind, default, depth, skipped):
    names = set(inspect.signature(kind.__init__).parameters)
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    wanted = {name: size for size, words in SIZES.items() for name in words.split()}
    wanted |= dict.fromkeys(DEPTHS.split(), depth) if depth else {}
    wanted |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY)
    settings = {}
    for name in names - skipped:
        value = vars(default).get(name)
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = type(value)(**_settings(type(value), value, depth, skipped))
        elif name in wanted and (type(value) is int or (value is None and name in UNSET)):
            settings[name] = wanted[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            settings[name] = value if value < VOCABULARY else 20 + sum(name.encode()) % 100
    return settings | copy.deepcopy(EXTRAS.get(kind.model_type, {}))


def _configurations(model_type):
    """Tries fewer and fewer changes, since a configuration may derive one size from others."""
    kind = transformers.CONFIG_MAPPING[model_type]
    heads = {"num_heads", "n_groups", "mamba_n_groups", "rotary_dim"}
    for depth in (4, 2, None):
        for skipped in (set(), {"head_dim"}, heads, heads | set(SIZES[8].split())):
            yield lambda d=depth, s=skipped: kind(**_settings(kind, kind(), d, s))


def outputs_of(model):
    """What the model computes of a fixed input. Images stay out, except for a model of images."""
    model.eval()
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        inputs = {
            "pixel_values": torch.rand(1, 3, model.config.image_size, model.config.image_size)
        }
    else:
        inputs = {"input_ids": TOKENS}
        if "use_cache" in inspect.signature(model.forward).parameters:
            inputs["use_cache"] = False
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = TOKENS
    with torch.no_grad():
        return model(**inputs)[0]


def tiny(model_type, auto="AutoModelForCausalLM"):
    """A model with random weights that runs, or LookupError with the reason why there is none."""
    make, reason = getattr(transformers, auto).from_config, None
    for configure in _configurations(model_type):
        try:
            with torch.device("meta"):
                count = make(configure()).num_parameters()
            if count > MOST_PARAMETERS:
                raise ValueError(f"it has {count} parameters")
            torch.manual_seed(0)
            model = make(configure())
            with torch.no_grad():  # Zeros and ones would hide a mix-up.
                for parameter in model.parameters():
                    if parameter.requires_grad:
                        parameter += 0.02 * torch.randn_like(parameter)
            if not outputs_of(model).isfinite().all():
                raise ValueError("its outputs are not finite")
            return model
        except Exception as error:
            reason = reason or f"{type(error).__name__}: {error}"
    raise LookupError(" ".join(reason.split())[:200])


def on_meta(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def weights_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def check_round_trip(model, folder):
    """From save_pretrained() into the meta device, and back to the same files."""
    loaded = on_meta(model)
    model.save_pretrained(folder / "theirs")
    sw.load(loaded, folder / "theirs")
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    assert torch.equal(outputs_of(loaded), outputs_of(model))
    sw.save(loaded, folder / "ours", "hf", sync=False)
    assert_same_tensors(weights_in(folder / "ours"), weights_in(folder / "theirs"))
    return loaded
