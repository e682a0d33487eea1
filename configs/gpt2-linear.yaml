# GPT-2's Conv1D weights, [in, out], to nn.Linear's [out, in], or back: it is its own inverse.
rules:
  - transpose: ["*.c_attn.weight", "*.c_proj.weight", "*.c_fc.weight"]
