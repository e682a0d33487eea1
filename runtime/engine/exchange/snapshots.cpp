#include "runtime/engine/exchange/snapshots.h"

#include <algorithm>

#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

bool copies_onto_itself(const Piece& piece) {
  return piece.source.memory && piece.source.memory.get() + piece.offset == piece.target &&
         piece.conversion.is_identity() &&
         std::all_of(piece.axes.begin(), piece.axes.end(),
                     [](const Axis& axis) { return axis.source_stride == axis.target_stride; });
}

}  // namespace

Snapshots::Snapshots(Engine& engine, std::vector<Piece>& pieces) : engine_(engine) {
  std::erase_if(pieces, copies_onto_itself);
  for (const Piece& piece : pieces) {
    std::int64_t span = size_of(piece.conversion.result());
    for (const Axis& axis : piece.axes) span += (axis.extent - 1) * axis.target_stride;
    written_.emplace_back(piece.target, piece.target + span);
  }
}

void Snapshots::protect(Piece& piece) {
  if (!piece.source.memory) return;
  if (!is_merged_) {
    // Sort the ranges, and stretch each to the furthest end so far. The last range that starts
    // before
    // an address then says how far any of those reaches.
    std::sort(written_.begin(), written_.end());
    for (std::size_t i = 1; i < written_.size(); ++i)
      written_[i].second = std::max(written_[i].second, written_[i - 1].second);
    is_merged_ = true;
  }
  // CUDA gives host and devices one address space.
  const std::byte* begin = piece.source.memory.get() + piece.offset;
  const std::byte* end = begin + source_span(piece.axes, size_of(piece.conversion.stored()));
  const auto after = std::partition_point(written_.begin(), written_.end(),
                                          [&](const auto& range) { return range.first < end; });
  if (after == written_.begin() || std::prev(after)->second <= begin) return;

  Relay relay(piece);
  const auto copy =
      std::make_shared<Tensor>(Tensor::empty({relay.size}, DType::uint8, piece.source.device));
  relay.place(copy->data(), copy->device());
  engine_.run(engine_.prepare({relay.pack}));
  piece = std::move(relay.unpack);
  piece.source.memory = {copy, copy->data()};
}

}  // namespace shardwright
