#include "shard/relay.h"

#include <algorithm>

#include "shard/strided_loop.h"

namespace shardwright {

Piece rows_of(const Piece& piece, std::int64_t first, std::int64_t count) {
  Piece rows = piece;
  rows.axes[0].extent = count;
  rows.offset += first * piece.axes[0].source_stride;
  rows.target += first * piece.axes[0].target_stride;
  return rows;
}

Piece row_of(const Piece& piece, std::int64_t index) {
  Piece row = rows_of(piece, index, 1);
  row.axes.erase(row.axes.begin());
  return row;
}

void split_piece(const Piece& piece, std::int64_t most, const std::function<void(Piece)>& emit) {
  const std::int64_t count = element_count(piece.axes);
  if (count <= most) return emit(piece);
  const std::int64_t extent = piece.axes[0].extent;
  const std::int64_t step = most / (count / extent);
  for (std::int64_t row = 0; row < extent; row += std::max<std::int64_t>(step, 1)) {
    if (step == 0) {
      split_piece(row_of(piece, row), most, emit);
    } else {
      emit(rows_of(piece, row, std::min(step, extent - row)));
    }
  }
}

// With the axes in the order of the source, each cut takes as many rows of the outermost axis as
// end inside the current stripe. A row that crosses a boundary is cut along the next axis.
void cut_into_stripes(Piece piece, std::int64_t base, std::int64_t stripe,
                      const std::function<void(std::int64_t, Piece)>& emit) {
  if (piece.axes.empty()) {
    const std::int64_t number = (base + piece.offset) / stripe;
    return emit(number, std::move(piece));
  }
  std::stable_sort(piece.axes.begin(), piece.axes.end(),
                   [](const Axis& a, const Axis& b) { return a.source_stride > b.source_stride; });
  const Axis outer = piece.axes[0];
  const std::span<const Axis> inner = std::span(piece.axes).subspan(1);
  const std::int64_t to_last_element = source_span(inner, 0);
  const std::int64_t most_rows = stripe / size_of(piece.conversion.stored()) / element_count(inner);
  for (std::int64_t row = 0; row < outer.extent;) {
    const std::int64_t start = base + piece.offset + row * outer.source_stride;
    const std::int64_t room = stripe - 1 - start % stripe - to_last_element;
    std::int64_t rows = room < 0 ? 0 : std::min(most_rows, outer.extent - row);
    if (rows > 0 && outer.source_stride > 0) rows = std::min(rows, room / outer.source_stride + 1);
    if (rows == 0) {
      cut_into_stripes(row_of(piece, row++), base, stripe, emit);
    } else {
      emit(start / stripe, rows_of(piece, row, rows));
      row += rows;
    }
  }
}

Relay::Relay(const Piece& piece)
    : pack(piece),
      unpack{.source = Source{},
             .target = piece.target,
             .axes = piece.axes,
             .conversion = piece.conversion,
             .name = piece.name,
             .target_device = piece.target_device},
      size(size_of(piece.conversion.stored())) {
  pack.conversion = Conversion(piece.conversion.stored(), piece.conversion.ops);
  unpack.conversion.ops = {};
  for (std::size_t d = piece.axes.size(); d-- > 0; size *= piece.axes[d].extent) {
    pack.axes[d].target_stride = unpack.axes[d].source_stride = size;
  }
  simplify_axes(unpack.axes, size_of(piece.conversion.stored()),
                size_of(piece.conversion.result()));
}

Relay Relay::after_casts(const Piece& piece) {
  Piece results = piece;
  results.conversion = Conversion(piece.conversion.result());
  Relay relay(results);
  relay.pack.conversion = piece.conversion;
  return relay;
}

void Relay::place(std::byte* data, Device device) {
  pack.target = data;
  pack.target_device = unpack.source.device = device;
  unpack.source.memory = {std::shared_ptr<void>(), data};
}

std::int64_t stored_bytes(const Piece& piece) {
  return element_count(piece.axes) * size_of(piece.conversion.stored());
}

bool is_plain_run(const Piece& piece) {
  const std::int64_t element = size_of(piece.conversion.stored());
  return piece.conversion.is_identity() && piece.axes.size() == 1 &&
         piece.axes[0].source_stride == element && piece.axes[0].target_stride == element;
}

}  // namespace shardwright
