#pragma once

#include <functional>

#include "runtime/names/policy/flat_tree.h"

namespace shardwright {

using Entries = std::vector<EntryPtr>;

/// Tensors that a layout rule makes out of others, which they replace.
struct Derivation {
  /// Throws a UsageError if the inputs do not fit. It is given their optimizer state too.
  using Make = std::function<Entries(const Entries& inputs)>;

  std::vector<Leaf*> inputs;
  /// Whole names.
  std::vector<std::string> outputs;
  Make make;
  /// The same for the inputs' block scales; null if those cannot follow.
  Make make_scales;
  /// Whether that holds even where the last block of a row or column is cut short.
  bool takes_ragged_blocks = false;
};

/// A block-quantised weight `w` has a factor for each square of this side in `w_scale_inv`.
inline constexpr std::int64_t kScaleBlock = 128;

/// By the leaf of a weight, that of its block scales.
using BlockScales = std::unordered_map<const Leaf*, Leaf*>;
BlockScales find_block_scales(FlatTree& tree);
/// Has the scales move or go with their weights, unless a rule has marked them itself.
void follow_with_scales(const BlockScales& scales);

/// Marks the leaves to become the outputs, and likewise their scales. `rule` is as in Leaf::rule.
void mark_derivations(const std::vector<Derivation>& derivations, const BlockScales& scales,
                      const std::string& rule);

}  // namespace shardwright
