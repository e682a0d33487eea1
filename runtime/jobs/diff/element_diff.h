#pragma once

#include <array>
#include <span>
#include <string>

#include <shardwright/dtype.h>

#include "shard/binary.h"

namespace shardwright {

struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

/// How the elements of two tensors differ, or those of a part of them.
struct ElementDiff {
  std::int64_t count = 0;
  double largest = 0;
  /// Row-major, of the first element that differs by `largest`.
  std::int64_t index = 0;
  /// The bytes of that element on each side.
  std::array<std::array<std::byte, 16>, 2> elements{};

  /// Takes in what was found in another part.
  void merge(const ElementDiff& other);
  void encode(BinaryWriter& out) const { out.fixed(*this); }
  static ElementDiff decode(BinaryReader& in) { return in.fixed<ElementDiff>(); }
};

/// Compares runs of equally many elements, of which the first has `index`. The dtypes can_cast().
ElementDiff compare_elements(DType first_dtype, std::span<const std::byte> first,
                             DType second_dtype, std::span<const std::byte> second,
                             std::int64_t index, Tolerance tolerance);

std::string describe_element(DType dtype, const std::byte* element);

}  // namespace shardwright
