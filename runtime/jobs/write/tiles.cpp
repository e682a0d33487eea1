#include "runtime/jobs/write/tiles.h"

#include <array>

#include "shard/geometry.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// Writing in short runs costs about as much as this many passes over a cached source.
constexpr std::int64_t kPassesOfScattering = 16;
constexpr std::int64_t kLeastWrittenRun = 4096;

// The bytes of files that a slot's elements are spread over.
std::int64_t spread_of(const Slot& slot) {
  static std::byte nowhere;
  std::vector<Piece> pieces;
  const Destination unused{&nowhere, row_major_strides(slot.box.shape, size_of(slot.entry->dtype))};
  if (slot.entry->defect().empty()) slot.entry->append_pieces(slot.box, unused, pieces);
  std::int64_t spread = 0;
  for (const Piece& piece : pieces) {
    // A computed piece is measured as if it were stored, since several inputs are no reason to cut.
    if (piece.source.file || piece.source.computed)
      spread += source_span(piece.axes, size_of(piece.conversion.stored()));
  }
  return spread;
}

// The second half, then the first, of the cut that reads least and leaves runs worth a write.
std::array<Slot, 2> halves_of(const Slot& slot) {
  const Shape& shape = slot.box.shape;
  const Strides strides = row_major_strides(shape, size_of(slot.entry->dtype));
  std::array<Slot, 2> best;
  std::optional<std::int64_t> least;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const std::int64_t half = shape[d] / 2;
    if (half == 0 || (least && half * strides[d] < kLeastWrittenRun)) continue;
    std::array halves{slot, slot};
    halves[0].box.offset[d] += half;
    halves[0].box.shape[d] -= half;
    halves[1].box.shape[d] = half;
    const std::int64_t spread = spread_of(halves[0]) + spread_of(halves[1]);
    // A later dimension must be clearly better, since it shortens the runs.
    if (least && spread > *least - *least / 8) continue;
    least = spread;
    best = std::move(halves);
  }
  return best;
}

}  // namespace

bool Tiles::pay_for(const std::vector<Slot>& batch) {
  std::int64_t excess = 0;
  for (const Slot& slot : batch) excess += spread_of(slot) - kPassesOfScattering * slot.nbytes();
  return excess > 0;
}

std::optional<Slot> Tiles::next(std::int64_t most) {
  while (!rest_.empty()) {
    Slot slot = std::move(rest_.back());
    rest_.pop_back();
    if (slot.nbytes() <= most) return slot;
    for (Slot& half : halves_of(slot)) rest_.push_back(std::move(half));
  }
  return std::nullopt;
}

}  // namespace shardwright
