#pragma once

#include <functional>

#include "runtime/names/rewrite/flat_tree.h"

namespace shardwright {

using Entries = std::vector<EntryPtr>;

/// What a layout rule asks for: that some tensors be replaced by others, which are views of them.
struct Derivation {
  /// Gives the outputs for the inputs, and throws a UsageError if those do not fit. It is called
  /// again for each moment of the inputs' optimizer state, so it must not depend on which tensors
  /// it is given.
  using Make = std::function<Entries(const Entries& inputs)>;

  Leaves inputs;
  /// The names of the outputs.
  std::vector<std::string> outputs;
  Make make;
  /// The same for the inputs' block scales; null if those cannot follow.
  Make make_scales;
  /// Whether `make_scales` is right even where the last block of a row or column is incomplete.
  bool takes_ragged_blocks = false;
};

/// A block-quantised weight `w` has a factor for each square of this side in `w_scale_inv`.
inline constexpr std::int64_t kScaleBlock = 128;

/// For the leaf of each block-quantised weight, the leaf of its scales.
using BlockScales = std::unordered_map<const Leaf*, Leaf*>;
BlockScales find_block_scales(FlatTree& tree);
/// For a rule that renames or drops: marks the scales to move or go with their weights, unless the
/// rule has marked them itself.
void follow_with_scales(const BlockScales& scales);

/// For a layout rule: marks the inputs to become the outputs, and likewise their scales. `rule` is
/// as in Leaf::rule.
void mark_derivations(const std::vector<Derivation>& derivations, const BlockScales& scales,
                      const std::string& rule);

}  // namespace shardwright
