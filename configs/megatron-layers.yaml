# Megatron's torch_dist stacks all layers on a leading axis. This gives each layer its own tensors.
rules:
  - unstack: {from: "*.decoder.layers.*", to: "*.decoder.layers.{n}.*"}
