#pragma once

#include <map>
#include <optional>
#include <string>

#include <shardwright/value.h>

namespace shardwright {

/// The union of the ranks' states at their last save. While only plain values change, as from one
/// step of a training to the next, those are all that the ranks must exchange.
class UnionCache {
 public:
  /// Encoded plain values by their position in the union. Nothing if it must be made anew.
  using PlainValues = std::optional<std::map<std::size_t, std::string>>;

  /// This rank's, unless more than those has changed.
  PlainValues plain_values(const Value& own, int rank);
  static void merge(PlainValues& all, PlainValues&& later);
  /// The last union, with the merged values of all ranks.
  Value renewed(const PlainValues& merged) const;
  /// Keeps the union, a tree of TensorNotes, that was made after the last plain_values().
  void remember(Value united);

 private:
  Value united_;
  std::string structure_;
  std::string next_structure_;
};

}  // namespace shardwright
