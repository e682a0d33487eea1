#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shardwright {

/// The size of each dimension of a tensor. A scalar has none.
using Shape = std::vector<std::int64_t>;
/// For each dimension, how far apart two neighbouring elements lie.
using Strides = std::vector<std::int64_t>;

/// The number of elements. Throws UsageError for a negative size or an overflow.
std::int64_t numel(const Shape& shape);

/// A rectangular part of a tensor: in each dimension, `shape` indices starting at `offset`.
struct Box {
  /// The index of the first element.
  Shape offset;
  /// How many indices the box has in each dimension.
  Shape shape;

  /// The box that covers all of a tensor of this shape.
  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
  /// Whether the box has no elements.
  bool empty() const;
  /// Whether offset and shape are equal.
  friend bool operator==(const Box&, const Box&) = default;
};

/// The elements in both boxes, or nothing if they share none.
std::optional<Box> intersect(const Box& a, const Box& b);

}  // namespace shardwright
