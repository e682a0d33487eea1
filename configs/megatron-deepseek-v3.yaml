# Megatron Core's DeepSeek-V3 to Transformers' names, with a tensor for each expert as on the hub.
# Take a training checkpoint with --select model. With --reverse, the way back.
let:
  layers: num_hidden_layers or args.num_layers
rules:
  # Other models have these names too, and compute something else with them.
  - &family {expect: {text: model_type, is: [deepseek_v3, kimi_k2], unless: any_model_type}}
  - {expect: {none: "model.*"}, only: reverse}
  - expect: {number: rope_interleave or 1, is: 1}
  - expect: {number: args.rotary_interleaved or 0, is: 0}
  - expect: {number: args.layernorm_zero_centered_gamma or args.apply_layernorm_1p or 0, is: 0}
  - include: megatron-whole
  # Transformer Engine has these norms inside the linear layers that follow them.
  - rename:
      - {from: "*.linear_q_up_proj.layer_norm_*", to: "*.q_layernorm.*"}
      - {from: "*.linear_kv_up_proj.layer_norm_*", to: "*.kv_layernorm.*"}
      - {from: "*.mlp.linear_fc1.layer_norm_*", to: "*.pre_mlp_layernorm.*"}
    optional: true
    only: forward
  # The layers that predict more tokens are numbered after the others.
  - {renumber: {match: "mtp.layers.{n}.transformer_layer.*", to: "decoder.layers.{n}.*", add: layers}, optional: true}
  - {rename: {from: "mtp.layers.{n}.final_layernorm.*", to: "mtp.layers.{n}.shared_head.norm.*"}, optional: true}
  - {renumber: {match: "mtp.layers.{n}.*", to: "model.layers.{n}.*", add: layers}, optional: true}
  - rename:
      - {from: "decoder.layers.{n}.input_layernorm.*", to: "model.layers.{n}.input_layernorm.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_kv_down_proj.*", to: "model.layers.{n}.self_attn.kv_a_proj_with_mqa.*"}
      - {from: "decoder.layers.{n}.self_attention.kv_layernorm.*", to: "model.layers.{n}.self_attn.kv_a_layernorm.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_kv_up_proj.*", to: "model.layers.{n}.self_attn.kv_b_proj.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_proj.*", to: "model.layers.{n}.self_attn.o_proj.*"}
      - {from: "decoder.layers.{n}.pre_mlp_layernorm.*", to: "model.layers.{n}.post_attention_layernorm.*"}
      - {from: "decoder.layers.{n}.mlp.router.weight", to: "model.layers.{n}.mlp.gate.weight"}
      - {from: "decoder.layers.{n}.mlp.router.expert_bias", to: "model.layers.{n}.mlp.gate.e_score_correction_bias"}
      - {from: "decoder.layers.{n}.mlp.experts.local_experts.*", to: "model.layers.{n}.mlp.experts.*"}
      - {from: "decoder.layers.{n}.mlp.shared_experts.*", to: "model.layers.{n}.mlp.shared_experts.*"}
      - {from: "decoder.final_layernorm.*", to: "model.norm.*"}
  # Smaller models have Q in one piece, and may lack dense layers or an output layer of their own.
  - rename:
      - {from: "decoder.layers.{n}.self_attention.linear_q_down_proj.*", to: "model.layers.{n}.self_attn.q_a_proj.*"}
      - {from: "decoder.layers.{n}.self_attention.q_layernorm.*", to: "model.layers.{n}.self_attn.q_a_layernorm.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_q_up_proj.*", to: "model.layers.{n}.self_attn.q_b_proj.*"}
      - {from: "decoder.layers.{n}.self_attention.linear_q_proj.*", to: "model.layers.{n}.self_attn.q_proj.*"}
      - {from: "decoder.layers.{n}.mlp.linear_*", to: "model.layers.{n}.mlp.linear_*"}
    optional: true
  - {expect: {none: "decoder.*"}, only: forward}
  - split: {from: "*.linear_fc1.weight", to: ["*.gate_proj.weight", "*.up_proj.weight"]}
  - rename: {from: "*.linear_fc2.weight", to: "*.down_proj.weight"}
  - include: megatron-vocabulary
  - rename: {from: embedding.word_embeddings.weight, to: model.embed_tokens.weight}
  - {rename: {from: output_layer.weight, to: lm_head.weight}, optional: true}
  - {expect: {none: ["embedding.*", "output_layer.*", "*.linear_fc*", "*.gate_weight"]}, only: forward}
  # The hub's files have the embedding and the head again in each layer that predicts more tokens.
  - tie: {from: model.embed_tokens.weight, for_each: "*.enorm.weight", to: "*.embed_tokens.weight"}
    optional: true
  - tie: {from: lm_head.weight, for_each: "*.enorm.weight", to: "*.shared_head.head.weight"}
    optional: true
  - {drop: "*.rotary_emb.inv_freq", optional: true, only: reverse}
  # The hub's release is float8.
  - {include: dequantize, optional: true, only: reverse}
  # The way back starts here.
  - *family
