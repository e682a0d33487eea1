# What megatron-llama and megatron-gpt2 share: any Megatron Core GPTModel, from rank files or from
# torch_dist, becomes whole tensors, layer by layer, under Transformer Engine's names.
rules:
  - expect: {number: args.layernorm_zero_centered_gamma or args.apply_layernorm_1p or 0, is: 0}
  - {drop: ["*_extra_state*", "common_state.*", "rng_state*", "rerun_state*"], optional: true, only: forward}
  - join:
      - {match: ["*.word_embeddings.weight", output_layer.weight], dim: 0}
      - {match: ["*.linear_qkv.weight", "*.linear_qkv.bias"], dim: 0}
      - {match: ["*.linear_fc1.weight", "*.linear_fc1.bias"], dim: 0}
      - {match: ["*.linear_proj.weight", "*.linear_fc2.weight"], dim: 1}
      - {match: ["*norm*", "*.linear_proj.bias", "*.linear_fc2.bias", "*.position_embeddings.*"], replicate: true}
  - {include: megatron-layers, optional: true, only: forward}
  - rename:
      - {from: "*.input_layernorm.*", to: "*.self_attention.linear_qkv.layer_norm_*"}
      - {from: "*.pre_mlp_layernorm.*", to: "*.mlp.linear_fc1.layer_norm_*"}
    optional: true
    only: forward
  - include: megatron-vocabulary
