# Megatron Core's Qwen3 to Transformers' names. Take a training checkpoint with --select model.
# With --reverse, the way back. It is a Llama with a norm on each head's Q and K.
rules:
  # Other models have these names too, and compute something else with them.
  - &family {expect: {text: model_type, is: qwen3, unless: any_model_type}}
  - {expect: {none: "model.*"}, only: reverse}
  - expect: {number: args.attention_output_gate or 0, is: 0}
  - include: megatron-llama
  - {expect: {none: ["mtp.*", "output_layer.*"]}, only: forward}
  - expect: {match: ["*.self_attn.q_norm.weight", "*.self_attn.k_norm.weight"], shape: [-1]}
  # The way back starts here.
  - *family
