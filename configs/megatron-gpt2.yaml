# Megatron Core's GPT to Transformers' GPT2LMHeadModel. Take a training checkpoint with
# --select model. With --reverse, the way back.
let:
  heads: n_head or args.num_attention_heads
rules:
  # Other models have these names too, and compute something else with them.
  - &family {expect: {text: model_type, is: [gpt2, gpt-sw3], unless: any_model_type}}
  - expect: {number: args.swiglu or 0, is: 0}
  - expect: {number: args.group_query_attention or 0, is: 0}
  - include: megatron-common
  # Megatron has Q, K and V head by head; GPT-2 has all of Q, then K, then V.
  - split: {from: "*.linear_qkv.weight", to: ["*.q.weight", "*.k.weight", "*.v.weight"], groups: heads}
  - split: {from: "*.linear_qkv.bias", to: ["*.q.bias", "*.k.bias", "*.v.bias"], groups: heads}
  - concat: {from: ["*.q.*", "*.k.*", "*.v.*"], to: "*.c_attn.*", parts: [1, 1, 1]}
  - rename:
      - {from: embedding.word_embeddings.weight, to: transformer.wte.weight}
      - {from: embedding.position_embeddings.weight, to: transformer.wpe.weight}
      - {from: "decoder.layers.{n}.self_attention.linear_qkv.layer_norm_*", to: "transformer.h.{n}.ln_1.*"}
      - {from: "decoder.layers.{n}.self_attention.c_attn.*", to: "transformer.h.{n}.attn.c_attn.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_proj.*", to: "transformer.h.{n}.attn.c_proj.*"}
      - {from: "decoder.layers.{n}.mlp.linear_fc1.layer_norm_*", to: "transformer.h.{n}.ln_2.*"}
      - {from: "decoder.layers.{n}.mlp.linear_fc1.*", to: "transformer.h.{n}.mlp.c_fc.*"}
      - {from: "decoder.layers.{n}.mlp.linear_fc2.*", to: "transformer.h.{n}.mlp.c_proj.*"}
      - {from: "decoder.final_layernorm.*", to: "transformer.ln_f.*"}
  - rename: {from: output_layer.weight, to: lm_head.weight}
    optional: true
  - {expect: {none: ["decoder.*", "embedding.*"]}, only: forward}
  - include: gpt2-linear
  # The hub's files lack the prefix, and have the attention masks.
  - rename: {regex: '^(wte|wpe|h|ln_f)\.', to: 'transformer.\1.'}
    optional: true
    only: reverse
  - {drop: ["*.attn.bias", "*.attn.masked_bias"], optional: true, only: reverse}
  # The way back starts here.
  - *family
