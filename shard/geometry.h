#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardwright/box.h>
#include <shardwright/dtype.h>

// Arithmetic on shapes and boxes.
namespace shardwright {

/// Row-major strides, in the unit of which one element takes `element_size`.
Strides row_major_strides(const Shape& shape, std::int64_t element_size = 1);
/// The size of a dense tensor, or nothing if a size is negative, there are too many dimensions or
/// the arithmetic overflows. Readers call it on every shape that a file claims.
std::optional<std::int64_t> checked_nbytes(const Shape& shape, DType dtype);
/// The same for a shape that a caller gives: throws UsageError if it is not valid.
std::int64_t valid_nbytes(const Shape& shape, DType dtype);
/// The sum of the products of corresponding elements.
std::int64_t dot(const Shape& index, const Strides& strides);
/// The position of `box` relative to the corner of `outer`.
Box relative_to(const Box& box, const Box& outer);

/// Whether `box` has the dimensions of `shape` and lies inside it.
bool fits(const Box& box, const Shape& shape);
/// Whether two boxes share an element.
bool do_meet(const Box& a, const Box& b);

/// Elements `begin` to `end` of `box`, counted in row-major order, as a few boxes in that order.
std::vector<Box> boxes_of_range(const Box& box, std::int64_t begin, std::int64_t end);

/// Where share `index` starts when `total` things are dealt into `shares` even runs.
inline std::int64_t share_start(std::int64_t total, int shares, int index) {
  return total / shares * index + total % shares * index / shares;
}

/// Says which elements of `shape` lie in none or in several of `boxes`, or nothing if each lies in
/// exactly one. Empty boxes are ignored.
std::optional<std::string> find_coverage_fault(const Shape& shape, std::span<const Box> boxes);

/// "[4, 8]"
std::string to_string(const Shape& shape);
/// "[0:4, 8:16]"
std::string to_string(const Box& box);

}  // namespace shardwright
