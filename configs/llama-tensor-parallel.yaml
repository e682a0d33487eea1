# How tensor-parallel ranks hold a Llama with Transformers' names, fused or not. With more ranks
# than key/value heads, neighbours hold the same one.
let:
  heads: num_attention_heads
  kv_heads: num_key_value_heads or heads
shard:
  - {match: "*.q_proj.*", dim: 0, heads: heads}
  - {match: ["*.k_proj.*", "*.v_proj.*"], dim: 0, heads: kv_heads}
  - {match: "*.qkv_proj.*", dim: 0, heads: [heads, kv_heads, kv_heads]}
  - {match: "*.gate_up_proj.*", dim: 0, parts: [1, 1]}
  - {match: ["*.o_proj.weight", "*.down_proj.weight"], dim: 1}
  - {match: ["*norm.weight", "*.o_proj.bias", "*.down_proj.bias"], replicate: true}
  # The rest is cut by rows: gate_proj, up_proj, embed_tokens and lm_head.
