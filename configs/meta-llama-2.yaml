# Meta's Llama 1 and 2, whose ranks each hold some columns of the embedding.
let:
  embedding_split: 1
rules:
  - include: meta-llama
