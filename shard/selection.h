#pragma once

#include <functional>
#include <vector>

#include "shard/entry.h"

namespace shardwright {

/// Elements of a tensor, and where each goes. Unlike a box, it may take several strided loops over
/// one dimension, which is what a box becomes on its way through a reshape. Never empty.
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

  Shape origin;
  /// Each has an extent above 1.
  std::vector<Loop> loops;
  std::byte* target = nullptr;
  Device device;
};

}  // namespace shardwright
