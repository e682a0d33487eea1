#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shardwright {

using Shape = std::vector<std::int64_t>;
using Strides = std::vector<std::int64_t>;

/// The number of elements. Throws UsageError for a negative size or an overflow.
std::int64_t numel(const Shape& shape);

/// A rectangular part of a tensor: in each dimension, `shape` indices starting at `offset`.
struct Box {
  Shape offset;
  Shape shape;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
  bool empty() const;
  friend bool operator==(const Box&, const Box&) = default;
};

/// The elements in both boxes, or nothing if they share none.
std::optional<Box> intersect(const Box& a, const Box& b);

}  // namespace shardwright
