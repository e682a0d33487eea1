# An example to copy and change; docs/reference/policies.md has the whole language. It takes the weights out
# of a training snapshot and names them for a refactored model:
#
#   state_dict.module.backbone.features.0.weight  ->  blocks.0.weight
#   state_dict.module.backbone.conv.1.bias        ->  conv1.bias
#   state_dict.module.classifier.weight           ->  head.weight

# Keep this subtree only. All names below are relative to it.
select: state_dict

# In order: each rule sees the names that the last one left. A rule that matches nothing is an error.
rules:
  - unwrap                  # Removes "module.", "_orig_mod." and the like.
  - strip_prefix: backbone  # Names without the prefix stay as they are.

  # {n} is one component and * is any text. The entries of a list apply at once.
  - rename:
      - {from: "features.{n}.*", to: "blocks.{n}.*"}
      - {from: "classifier.*", to: "head.*"}

  # A regex replaces every match within a name. Single quotes keep its backslashes.
  - rename: {regex: 'conv\.(\d+)', to: 'conv\1'}

  - drop: "*.num_batches_tracked"
    optional: true          # Older files have none.
  - cast: {match: "*.weight", to: bfloat16}

# How to cut tensors where no target decides. The first match wins; the default is dim 0.
shard:
  - {match: "head.weight", dim: 1}
  - {match: "*.bias", replicate: true}

# What may differ between the checkpoint and the target.
missing: ["*.num_batches_tracked"]
unexpected: error
