#pragma once

#include <optional>
#include <unordered_set>

#include "runtime/names/match/saved_index.h"
#include "runtime/state/target/matching.h"

namespace shardwright {

/// Whether a value holds something that is loaded in place, and so cannot be replaced as a whole.
bool has_live_parts(const Value& value);
/// Whether a value itself is a Stateful or a PerRank.
bool is_stateful(const Value& value);

/// Sorts the checkpoint's leaves once a target has been matched. A leaf that was not taken is
/// unexpected if it is a tensor in a part of the tree that the target claims, and otherwise merely
/// unused. So loading only the model of a training snapshot is no error, but lacking a layer is.
class LeftoverSorter {
 public:
  /// Both must outlive this.
  LeftoverSorter(SavedIndex& saved, Matching& matching) : saved_(saved), matching_(matching) {}

  /// The target claims the whole checkpoint.
  void claim_all() { subtrees_.emplace_back(); }
  /// A flat dict of tensors claims the whole checkpoint; a dict of modules and the like only what
  /// lies under its keys.
  void claim_keys_of(const Dict& state);
  /// Notes an optimizer whose state is matched name by name, like any dict.
  void note_optimizer(const std::string& name);
  bool has_optimizers() const { return !optimizer_states_.empty(); }

  /// Warns of those optimizers whose saved state is keyed by position.
  void warn_of_positions();
  /// Fills the matching's `taken` and `leftovers`. `names` are the target's. This moves the names
  /// out of the index, so call it last.
  void sort(const std::vector<std::string>& names);

 private:
  std::optional<std::string> optimized_parameter(const std::string& bare) const;
  bool is_of_frozen_parameter(const std::string& bare,
                              const std::unordered_set<std::string>& optimized) const;

  SavedIndex& saved_;
  Matching& matching_;
  std::vector<std::string> subtrees_;
  std::vector<std::string> optimizer_states_;
};

}  // namespace shardwright
