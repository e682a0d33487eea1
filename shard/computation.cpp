#include "shard/computation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "shard/dtype_traits.h"
#include "shard/geometry.h"
#include "shard/plan.h"
#include "shard/relay.h"
#include "shard/selection.h"

namespace shardwright {
namespace {

// Computing this many unwanted elements costs about as much as starting another tile.
constexpr std::int64_t kLongestSkip = std::int64_t{16} << 10;

class ComputedEntry final : public Entry {
 public:
  ComputedEntry(Computation computation, DType dtype, Role role)
      : Entry(dtype, computation.shape, role),
        computation_(std::make_shared<const Computation>(std::move(computation))) {}

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    append_selected({box, destination}, pieces);
  }

  void append_selected(const Selection& selection, std::vector<Piece>& pieces) const override {
    const Strides strides = row_major_strides(shape, size_of(dtype));
    Piece& piece = pieces.emplace_back();
    piece.source.computed = computation_;
    piece.offset = dot(selection.origin, strides);
    piece.target = selection.target;
    piece.target_device = selection.device;
    piece.conversion = Conversion(dtype);
    for (const Selection::Loop& loop : selection.loops)
      piece.axes.push_back({loop.extent, loop.step * strides[loop.dim], loop.target_stride});
  }

  std::string defect() const override {
    for (const EntryPtr& input : computation_->inputs) {
      if (std::string found = input->defect(); !found.empty()) return found;
    }
    return {};
  }

 private:
  std::shared_ptr<const Computation> computation_;
};

// The blocks that a box touches, as a box of the grid of blocks.
Box blocks_around(Box box, const Shape& block) {
  for (std::size_t d = 0; d < block.size(); ++d) {
    const std::int64_t last = (box.offset[d] + box.shape[d] - 1) / block[d];
    box.offset[d] /= block[d];
    box.shape[d] = last + 1 - box.offset[d];
  }
  return box;
}

// Whether some loop leaves out many elements of the piece's box between two of its turns.
bool skips_much(Piece piece) {
  for (; !piece.axes.empty(); piece = row_of(piece, 0)) {
    const std::int64_t turns = piece.axes[0].extent;
    const std::int64_t apart = numel(computed_box(row_of(piece, 0)).shape) * turns;
    if (numel(computed_box(piece).shape) - apart > kLongestSkip * (turns - 1)) return true;
  }
  return false;
}

}  // namespace

std::vector<Box> Computation::input_boxes(const Box& box) const {
  if (const auto* scaling = std::get_if<Dequantization>(&kernel)) {
    Shape in_a_byte(shape.size(), 1);
    if (scaling->is_packed) in_a_byte.back() = 2;
    return {blocks_around(box, in_a_byte), blocks_around(box, scaling->block)};
  }
  if (std::holds_alternative<LowRankUpdate>(kernel)) {
    const std::int64_t rank = inputs[0]->shape[0];
    return {Box{{0, box.offset[1]}, {rank, box.shape[1]}},
            Box{{box.offset[0], 0}, {box.shape[0], rank}}, box};
  }
  return std::vector<Box>(inputs.size(), box);  // NOLINT(modernize-return-braced-init-list)
}

std::string Computation::description() const {
  std::string text;
  if (const auto* scaling = std::get_if<Dequantization>(&kernel)) {
    text = fmt::format("dequantization of {} blocks of {}", scaling->is_packed ? "packed" : "plain",
                       to_string(scaling->block));
  } else if (const auto* update = std::get_if<LowRankUpdate>(&kernel)) {
    text = fmt::format("low-rank update times {}", update->scale);
  } else {
    const auto& sum = std::get<WeightedSum>(kernel);
    text = fmt::format("sum weighted {} over {}", fmt::join(sum.weights, ", "), sum.divisor);
  }
  return fmt::format("{}, giving {}{}", text, to_string(shape),
                     has_default_dtype ? " in any dtype" : "");
}

bool is_computable(DType dtype) {
  return is_floating_point(component_of(dtype)) && size_of(component_of(dtype)) > 1;
}

EntryPtr make_computed_entry(Computation computation, DType dtype, Role role) {
  valid_nbytes(computation.shape, DType::float64);
  return std::make_shared<ComputedEntry>(std::move(computation), dtype, role);
}

EntryPtr unrounded(const EntryPtr& entry) {
  const std::optional<Piece> first = first_piece_of(*entry);
  const bool is_computed = first && first->source.computed;
  return is_computed && size_of(entry->dtype) == 2 ? make_cast_entry(entry, DType::float32) : entry;
}

// A piece never wraps around a dimension, so its offset and strides unravel one by one.
Box computed_box(const Piece& piece) {
  const Shape& shape = piece.source.computed->shape;
  const Strides strides = row_major_strides(shape, size_of(piece.conversion.stored()));
  Box box{Shape(shape.size(), 0), Shape(shape.size(), 1)};
  const auto add = [&](Shape& index, std::int64_t distance, std::int64_t times) {
    for (std::size_t d = 0; d < shape.size(); distance %= strides[d++])
      index[d] += distance / strides[d] * times;
  };
  add(box.offset, piece.offset, 1);
  for (const Axis& axis : piece.axes) add(box.shape, axis.source_stride, axis.extent - 1);
  return box;
}

void cut_computed(Piece piece, std::int64_t most, const std::function<void(Piece)>& emit) {
  std::erase_if(piece.axes, [](const Axis& axis) { return axis.extent == 1; });
  std::ranges::stable_sort(piece.axes, std::greater(), &Axis::source_stride);
  const std::int64_t size = numel(computed_box(piece).shape);
  const bool is_sparse = size > kLongestSkip && skips_much(piece);
  if (size <= most && !is_sparse) return emit(std::move(piece));
  const std::int64_t turns = piece.axes[0].extent;
  const std::int64_t cuts = is_sparse ? turns : (size + most - 1) / most;
  const std::int64_t step = std::max<std::int64_t>(turns / cuts, 1);
  for (std::int64_t first = 0; first < turns; first += step)
    cut_computed(rows_of(piece, first, std::min(step, turns - first)), most, emit);
}

void for_each_stored(const Piece& piece, const std::function<void(const Piece&)>& visit) {
  if (!piece.source.computed) return visit(piece);
  const Computation& computation = *piece.source.computed;
  cut_computed(piece, numel(computation.shape), [&](const Piece& cut) {
    const std::vector<Box> boxes = computation.input_boxes(computed_box(cut));
    std::vector<Piece> inputs;
    for (std::size_t i = 0; i < boxes.size(); ++i) {
      const Entry& input = *computation.inputs[i];
      static std::byte nowhere;
      collect_pieces(input, piece.name, boxes[i],
                     {&nowhere, row_major_strides(boxes[i].shape, size_of(input.dtype))}, inputs);
    }
    for (const Piece& input : inputs) for_each_stored(input, visit);
  });
}

}  // namespace shardwright
