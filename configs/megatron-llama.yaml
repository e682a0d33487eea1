# Megatron Core's Llama to Transformers' names. Take a training checkpoint with --select model.
# With --reverse --set tp=N --shards N, the fused layout as N tensor-parallel ranks hold it.
let:
  heads: num_attention_heads or args.num_attention_heads
  # Megatron ignores num_query_groups unless the flag is on.
  kv_heads: num_key_value_heads or args.group_query_attention * (args.num_query_groups - heads) + heads or heads
rules:
  # Other models have these names too, and compute something else with them.
  - &family {expect: {text: model_type, is: [llama, mistral, ministral, qwen2, qwen3, smollm3, seed_oss, cwm], unless: any_model_type}}
  - expect: {number: args.rotary_interleaved or 0, is: 0}
  - expect: {number: args.swiglu or 1, is: 1}
  # Each rank holds its gate rows and then its up rows.
  - join: {match: ["*.linear_fc1.weight", "*.linear_fc1.bias"], dim: 0, parts: [1, 1]}
  - include: megatron-common
  - rename:
      - {from: embedding.word_embeddings.weight, to: model.embed_tokens.weight}
      - {from: "decoder.layers.{n}.self_attention.linear_qkv.layer_norm_*", to: "model.layers.{n}.input_layernorm.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_qkv.*", to: "model.layers.{n}.self_attn.qkv.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_proj.*", to: "model.layers.{n}.self_attn.o_proj.*"}
      - {from: "decoder.layers.{n}.mlp.linear_fc1.layer_norm_*", to: "model.layers.{n}.post_attention_layernorm.*"}
      - {from: "decoder.layers.{n}.mlp.linear_fc1.*", to: "model.layers.{n}.mlp.gate_up.*"}
      - {from: "decoder.layers.{n}.mlp.linear_fc2.*", to: "model.layers.{n}.mlp.down_proj.*"}
      - {from: "decoder.final_layernorm.*", to: "model.norm.*"}
  - rename:
      - {from: output_layer.weight, to: lm_head.weight}
      - {from: "decoder.layers.{n}.self_attention.q_layernorm.*", to: "model.layers.{n}.self_attn.q_norm.*"}
      - {from: "decoder.layers.{n}.self_attention.k_layernorm.*", to: "model.layers.{n}.self_attn.k_norm.*"}
    optional: true
  - {expect: {none: ["decoder.*", "embedding.*"]}, only: forward}
  - split:
      from: "*.qkv.*"
      to: ["*.q_proj.*", "*.k_proj.*", "*.v_proj.*"]
      groups: kv_heads
      parts: [heads, kv_heads, kv_heads]
  - split: {from: "*.gate_up.*", to: ["*.gate_proj.*", "*.up_proj.*"]}
  - {drop: "*.rotary_emb.inv_freq", optional: true, only: reverse}
  # The way back starts here.
  - *family
