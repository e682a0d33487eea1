# A tensor for each expert to gate_up_proj [experts, 2 * inner, hidden] and down_proj
# [experts, hidden, inner]. With --reverse, the way back, to the names that Qwen and DeepSeek use.
rules:
  - rename:    # Mixtral's names
      - {from: "*.experts.{e}.w1.weight", to: "*.experts.{e}.gate_proj.weight"}
      - {from: "*.experts.{e}.w3.weight", to: "*.experts.{e}.up_proj.weight"}
      - {from: "*.experts.{e}.w2.weight", to: "*.experts.{e}.down_proj.weight"}
    optional: true
    only: forward
  - concat:
      from: ["*.experts.{e}.gate_proj.weight", "*.experts.{e}.up_proj.weight"]
      to: "*.experts.{e}.gate_up_proj.weight"
      parts: [1, 1]
  - stack: {from: "*.experts.{e}.gate_up_proj.weight", to: "*.experts.gate_up_proj"}
  - stack: {from: "*.experts.{e}.down_proj.weight", to: "*.experts.down_proj"}
