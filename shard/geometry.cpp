#include "shard/geometry.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "shard/fail.h"
#include "shard/limits.h"

namespace shardwright {
namespace {

std::optional<std::int64_t> checked_product(const Shape& shape, std::int64_t product) {
  bool has_zero = false;
  // Sizes beside a zero must not overflow either, since strides are made of them.
  for (const std::int64_t size : shape) {
    has_zero |= size == 0;
    if (size < 0 || __builtin_mul_overflow(product, std::max<std::int64_t>(size, 1), &product)) {
      return std::nullopt;
    }
  }
  return has_zero ? 0 : product;
}

// Along `dim`, a range of elements is the end of one row, some whole rows, and the start of
// another. The whole rows are one box, and each partial row is the same problem in the next
// dimension.
void append_range(Box box, std::size_t dim, std::int64_t begin, std::int64_t end,
                  std::vector<Box>& boxes) {
  if (begin == end) return;
  if (dim == box.shape.size()) {
    boxes.push_back(std::move(box));
    return;
  }
  const std::int64_t row = row_major_strides(box.shape)[dim];
  const auto rows = [&](std::int64_t first, std::int64_t count) {
    Box part = box;
    part.offset[dim] += first;
    part.shape[dim] = count;
    return part;
  };
  const std::int64_t first_whole = (begin + row - 1) / row;
  const std::int64_t end_whole = end / row;
  if (first_whole > end_whole) {
    append_range(rows(end_whole, 1), dim + 1, begin % row, end % row, boxes);
    return;
  }
  if (begin % row != 0) append_range(rows(first_whole - 1, 1), dim + 1, begin % row, row, boxes);
  if (end_whole > first_whole) boxes.push_back(rows(first_whole, end_whole - first_whole));
  if (end % row != 0) append_range(rows(end_whole, 1), dim + 1, 0, end % row, boxes);
}

// Checks that `boxes` cover `cell` exactly once. It cuts dimension `dim` into slabs inside which no
// box starts or ends, and checks each slab along the next dimension with the boxes that span it.
// After the last dimension, exactly one box must be left.
std::optional<std::string> sweep(Box& cell, std::size_t dim, std::vector<const Box*> boxes,
                                 std::int64_t& steps_left) {
  if ((steps_left -= std::ssize(boxes)) < 0)
    return "its shards are too many and too irregular to check";
  if (boxes.empty()) return fmt::format("no shard holds elements {}", to_string(cell));
  if (dim == cell.shape.size()) {
    if (boxes.size() == 1) return std::nullopt;
    return fmt::format("shards {} and {} overlap", to_string(*boxes[0]), to_string(*boxes[1]));
  }
  const auto end_of = [dim](const Box* box) { return box->offset[dim] + box->shape[dim]; };
  std::sort(boxes.begin(), boxes.end(),
            [dim](const Box* a, const Box* b) { return a->offset[dim] < b->offset[dim]; });
  const std::int64_t size = cell.shape[dim];
  std::vector<const Box*> active;
  auto next = boxes.begin();
  for (std::int64_t at = 0; at < size;) {
    std::erase_if(active, [&](const Box* box) { return end_of(box) <= at; });
    for (; next != boxes.end() && (*next)->offset[dim] == at; ++next) active.push_back(*next);
    std::int64_t until = next == boxes.end() ? size : (*next)->offset[dim];
    for (const Box* box : active) until = std::min(until, end_of(box));
    cell.offset[dim] = at;
    cell.shape[dim] = until - at;
    if (auto fault = sweep(cell, dim + 1, active, steps_left)) return fault;
    at = until;
  }
  cell.offset[dim] = 0;
  cell.shape[dim] = size;
  return std::nullopt;
}

}  // namespace

std::int64_t numel(const Shape& shape) {
  const auto count = checked_product(shape, 1);
  if (!count) fail<UsageError>("{} is not a valid shape", to_string(shape));
  return *count;
}

bool Box::empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

bool do_meet(const Box& a, const Box& b) {
  if (a.shape.size() != b.shape.size()) {
    fail<UsageError>("boxes {} and {} differ in dimensions", to_string(a), to_string(b));
  }
  for (std::size_t d = 0; d < a.shape.size(); ++d) {
    if (std::min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]) <=
        std::max(a.offset[d], b.offset[d]))
      return false;
  }
  return true;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  if (!do_meet(a, b)) return std::nullopt;
  Box common = a;
  for (std::size_t d = 0; d < a.shape.size(); ++d) {
    common.offset[d] = std::max(a.offset[d], b.offset[d]);
    common.shape[d] =
        std::min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]) - common.offset[d];
  }
  return common;
}

Strides row_major_strides(const Shape& shape, std::int64_t element_size) {
  Strides strides(shape.size());
  for (std::size_t d = shape.size(); d-- > 0;) {
    strides[d] = element_size;
    element_size *= std::max<std::int64_t>(shape[d], 1);
  }
  return strides;
}

std::optional<std::int64_t> checked_nbytes(const Shape& shape, DType dtype) {
  if (shape.size() > limits::kDimensions) return std::nullopt;
  return checked_product(shape, size_of(dtype));
}

std::int64_t valid_nbytes(const Shape& shape, DType dtype) {
  const auto size = checked_nbytes(shape, dtype);
  if (!size) fail<UsageError>("{} is not a valid shape", to_string(shape));
  return *size;
}

std::int64_t dot(const Shape& index, const Strides& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

Box relative_to(const Box& box, const Box& outer) {
  Box moved = box;
  for (std::size_t d = 0; d < box.offset.size(); ++d) moved.offset[d] -= outer.offset[d];
  return moved;
}

bool fits(const Box& box, const Shape& shape) {
  if (box.offset.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (box.offset[d] < 0 || box.shape[d] < 0 || box.offset[d] > shape[d] ||
        box.shape[d] > shape[d] - box.offset[d]) {
      return false;
    }
  }
  return true;
}

std::vector<Box> boxes_of_range(const Box& box, std::int64_t begin, std::int64_t end) {
  std::vector<Box> boxes;
  append_range(box, 0, begin, end, boxes);
  return boxes;
}

std::optional<std::string> find_coverage_fault(const Shape& shape, std::span<const Box> boxes) {
  std::vector<const Box*> filled;
  for (const Box& box : boxes) {
    if (box.empty()) continue;
    if (!fits(box, shape)) {
      return fmt::format("a shard of shape {} at {} lies outside the shape {}",
                         to_string(box.shape), to_string(box.offset), to_string(shape));
    }
    filled.push_back(&box);
  }
  Box cell = Box::whole(shape);
  if (cell.empty()) return std::nullopt;
  // A grid takes a step for each box and dimension; only staggered boxes take more.
  std::int64_t steps_left = limits::kStaggeredSteps + std::ssize(filled) * (std::ssize(shape) + 1);
  return sweep(cell, 0, std::move(filled), steps_left);
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string to_string(const Box& box) {
  std::string text;
  for (std::size_t d = 0; d < std::min(box.offset.size(), box.shape.size()); ++d) {
    text += fmt::format("{}{}:{}", d == 0 ? "" : ", ", box.offset[d], box.offset[d] + box.shape[d]);
  }
  return "[" + text + "]";
}

}  // namespace shardwright
