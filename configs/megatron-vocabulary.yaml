# Megatron pads its vocabulary. This takes the padding off.
let:
  vocabulary: vocab_size or args.vocab_size or args.padded_vocab_size
  # The way back pads the vocabulary to a multiple of this: 128 times the tensor-parallel size.
  vocabulary_multiple: 128 * tp
  tp: 1
rules:
  - trim: {match: ["*.word_embeddings.weight", output_layer.weight], to: vocabulary, multiple_of: vocabulary_multiple}
    optional: true
