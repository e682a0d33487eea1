# Any checkpoint of a Megatron Core GPTModel with SwiGLU becomes the state dict that the model would
# have on one rank: whole tensors, for each layer and each expert, under Megatron's own names.
rules:
  - expect: {number: args.swiglu or 1, is: 1}
  - expect: {number: args.moe_mlp_glu_interleave_size or 0, is: 0}
  - expect: {number: args.moe_shared_expert_glu_interleave_size or 0, is: 0}
  - {drop: ["*_extra_state*", "common_state.*", "rng_state*", "rerun_state*"], optional: true, only: forward}
  - rename: {regex: '\.experts\.(linear_fc\d\.[a-z]+)(\d+)$', to: '.experts.local_experts.\2.\1'}
    optional: true
    only: forward
  - {rename: {from: "*.mtp_model_layer.*", to: "*.transformer_layer.*"}, optional: true, only: forward}
  - join:
      # Each rank holds its gate rows and then its up rows.
      - {match: ["*.linear_fc1.weight", "*.linear_fc1.bias"], dim: 0, parts: [1, 1]}
      - {match: ["*norm*", "*.router.*", "*.linear_proj.bias", "*.linear_fc2.bias", "*.position_embeddings.*"], replicate: true}
      - {match: ["*.linear_q_down_proj.weight", "*.linear_kv_down_proj.weight"], replicate: true}
      - {match: ["*.linear_qkv.*", "*.linear_q_proj.*", "*.linear_q_up_proj.*", "*.linear_kv_up_proj.*"], dim: 0}
      - {match: ["*.word_embeddings.weight", output_layer.weight, "*.eh_proj.weight"], dim: 0}
      - {match: ["*.linear_proj.weight", "*.linear_fc2.weight"], dim: 1}
  - {include: megatron-layers, optional: true, only: forward}
  - unstack: {from: "*.experts.experts.linear_*", to: "*.experts.local_experts.{e}.linear_*"}
    optional: true
    only: forward
