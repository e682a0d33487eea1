#pragma once

#include <string>
#include <vector>

#include <shardwright/value.h>

namespace shardwright {

/// The union of the ranks' states at their last save. While only plain values change, as from one
/// step of a training to the next, those are all that the ranks must exchange.
class UnionCache {
 public:
  /// A rank's message to merge(): its plain values, or nothing if more than those has changed.
  std::string describe(const Value& own, int rank);
  /// On rank 0: all ranks' values, or nothing if the union must be made anew.
  static std::string merge(std::vector<std::string>& descriptions);
  /// The last union, with merge()'s values.
  Value renewed(std::string_view merged) const;
  /// Keeps the union, a tree of TensorNotes, that was made after the last describe().
  void remember(Value united);

 private:
  Value united_;
  std::string structure_;
  std::string next_structure_;
};

}  // namespace shardwright
