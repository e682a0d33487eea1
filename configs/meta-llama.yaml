# Meta's Llama 3 (a folder with consolidated.NN.pth and params.json) to Transformers' names.
# With --reverse, the way back. For Llama 1 and 2, see meta-llama-2.
let:
  hidden: dim or hidden_size
  heads: n_heads or num_attention_heads
  kv_heads: n_kv_heads or num_key_value_heads or heads
  head_size: head_dim or hidden / heads
  embedding_split: 0
rules:
  - join:
      - {match: tok_embeddings.weight, dim: embedding_split}
      - {match: ["*.wq.*", "*.wk.*", "*.wv.*", "*.w1.*", "*.w3.*", output.weight], dim: 0}
      - {match: ["*.wo.weight", "*.w2.weight"], dim: 1}
      - {match: ["*norm.weight", "*.freqs"], replicate: true}
  # This fails if the embedding was joined along the wrong dim: Llama 2 needs meta-llama-2.
  - expect: {match: tok_embeddings.weight, shape: [-1, hidden]}
  # And these if a rank's file is missing, or a number of heads is wrong.
  - expect: {match: "*.wq.weight", shape: [heads * head_size, hidden]}
  - expect: {match: "*.wk.weight", shape: [kv_heads * head_size, hidden]}
  - {drop: "*.rope.freqs", optional: true, only: forward}
  - tie: {from: tok_embeddings.weight, to: output.weight, if_missing: true}
    only: reverse
  - rotary: {match: "*.wq.*", heads: heads, to: halves}
  - rotary: {match: "*.wk.*", heads: kv_heads, to: halves}
  - rename:
      - {from: tok_embeddings.weight, to: model.embed_tokens.weight}
      - {from: "layers.{n}.attention.wq.*", to: "model.layers.{n}.self_attn.q_proj.*"}
      - {from: "layers.{n}.attention.wk.*", to: "model.layers.{n}.self_attn.k_proj.*"}
      - {from: "layers.{n}.attention.wv.*", to: "model.layers.{n}.self_attn.v_proj.*"}
      - {from: "layers.{n}.attention.wo.*", to: "model.layers.{n}.self_attn.o_proj.*"}
      - {from: "layers.{n}.feed_forward.w1.*", to: "model.layers.{n}.mlp.gate_proj.*"}
      - {from: "layers.{n}.feed_forward.w3.*", to: "model.layers.{n}.mlp.up_proj.*"}
      - {from: "layers.{n}.feed_forward.w2.*", to: "model.layers.{n}.mlp.down_proj.*"}
      - {from: "layers.{n}.attention_norm.*", to: "model.layers.{n}.input_layernorm.*"}
      - {from: "layers.{n}.ffn_norm.*", to: "model.layers.{n}.post_attention_layernorm.*"}
      - {from: norm.weight, to: model.norm.weight}
  - rename: {from: output.weight, to: lm_head.weight}
    optional: true
  - {drop: "*.rotary_emb.inv_freq", optional: true, only: reverse}
