# Megatron Core's Qwen3-MoE to Transformers' names, with a tensor for each expert as on the hub.
# Take a training checkpoint with --select model. With --reverse, the way back.
rules:
  # Other models have these names too, and compute something else with them.
  - &family {expect: {text: model_type, is: qwen3_moe, unless: any_model_type}}
  - {expect: {none: "model.*"}, only: reverse}
  - expect: {number: args.attention_output_gate or 0, is: 0}
  - include: megatron-whole
  - rename:
      - {from: "decoder.layers.{n}.mlp.router.weight", to: "model.layers.{n}.mlp.gate.weight"}
      - {from: "decoder.layers.{n}.mlp.experts.local_experts.{e}.linear_fc1.weight", to: "model.layers.{n}.mlp.experts.{e}.gate_up.weight"}
      - {from: "decoder.layers.{n}.mlp.experts.local_experts.{e}.linear_fc2.weight", to: "model.layers.{n}.mlp.experts.{e}.down_proj.weight"}
  # Before experts, the norm is a module of its own.
  - {rename: {from: "*.mlp.linear_fc1.layer_norm_*", to: "*.pre_mlp_layernorm.*"}, only: reverse}
  # The rest is a Llama, which need have no dense layer. That also parts `gate_up`.
  - {include: megatron-llama, optional: true, let: {any_model_type: 1}}
  - {expect: {none: ["mtp.*", "output_layer.*"]}, only: forward}
  - expect: {match: ["*.q_proj.weight", "*.o_proj.weight", "*.embed_tokens.weight"], shape: [-1, -1]}
  - expect: {match: ["*.q_norm.weight", "*.k_norm.weight", "*_layernorm.weight", model.norm.weight], shape: [-1]}
  # The way back starts here.
  - *family
