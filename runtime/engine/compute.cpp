// How a job fills computed pieces whose inputs may have to pass between ranks. The ranks go in
// lockstep: each takes a bufferful of tiles, they fetch the inputs together, and each computes its
// own.
#include "runtime/engine/job.h"

namespace shardwright {

void Job::compute_in_lockstep(const std::vector<Piece>& pieces) {
  const std::int64_t capacity = engine_->options().memory / 4;
  Buffer memory;
  std::span<std::byte> scratch;
  std::vector<Tile> tiles;
  std::vector<Piece> inputs;
  const auto finish_tiles = [&] {
    if (tiles.empty()) return;
    fetch_if_anyone_asks(true, std::exchange(inputs, {}));
    engine_->compute(std::exchange(tiles, {}));
  };
  const auto add_tile = [&](const Piece& cut, std::int64_t size) {
    if (size > std::ssize(scratch)) {
      finish_tiles();
      scratch = memory.take(std::max(size, capacity));
    }
    Tile& tile = tiles.emplace_back(cut, scratch.data());
    scratch = scratch.subspan(size);
    std::ranges::move(std::exchange(tile.inputs, {}), std::back_inserter(inputs));
  };
  group_.together("computing", [&] {
    for (const Piece& piece : pieces) {
      cut_computed(piece, capacity, [&](const Piece& part) {
        Tile::cut(part, std::min(engine_->read_size(), capacity), nullptr, add_tile);
      });
    }
    finish_tiles();
    while (fetch_if_anyone_asks(false, {})) {
    }
  });
}

}  // namespace shardwright
