"""The fewest weights that make a whole GPTModel."""

IN_A_LAYER = (
    "self_attention.linear_qkv.layer_norm_weight",
    "self_attention.linear_qkv.weight",
    "self_attention.linear_proj.weight",
    "mlp.linear_fc1.layer_norm_weight",
    "mlp.linear_fc1.weight",
    "mlp.linear_fc2.weight",
)
WHOLE_MODEL = (
    "embedding.word_embeddings.weight",
    *(f"decoder.layers.0.{name}" for name in IN_A_LAYER),
    "decoder.final_layernorm.weight",
)
