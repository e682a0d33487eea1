#pragma once

#include <functional>
#include <vector>

#include "shard/entry.h"

namespace shardwright {

/// Some elements of a tensor, and where in memory each is to go. It is never empty.
///
/// A box is enough to ask a stored tensor for elements, but not to pass through a reshape: the
/// first two columns of a 3 x 4 matrix are elements 0, 1, 4, 5, 8 and 9 of the flattened one. A
/// selection describes those as two nested loops over the one dimension: 3 turns with a step of 4,
/// and 2 turns with a step of 1.
struct Selection {
  struct Loop {
    std::int64_t extent = 1;
    std::size_t dim = 0;
    std::int64_t step = 1;  ///< In indices of that dimension.
    std::int64_t target_stride = 0;
  };
  using Visit = std::function<void(Selection)>;

  Selection(const Box& box, const Destination& destination);

  /// How far its last index in a dimension lies past its first.
  std::int64_t reach(std::size_t dim) const;
  /// Visits its elements with an index from `begin` to `end` in a dimension, as a few selections.
  void clip(std::size_t dim, std::int64_t begin, std::int64_t end, const Visit& visit) const;
  /// Visits the same elements of a tensor that has gone from one shape to another.
  void reshape(const Shape& from, const Shape& to, const Visit& visit) const;

  /// The index of the first element.
  Shape origin;
  /// Each has an extent above 1.
  std::vector<Loop> loops;
  /// Where the first element goes.
  std::byte* target = nullptr;
  Device device;
};

}  // namespace shardwright
