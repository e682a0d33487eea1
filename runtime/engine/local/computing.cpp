// How an engine fills computed pieces whose inputs it can reach itself.
#include "runtime/engine/local/engine.h"

namespace shardwright {

// The scratch and the reads that fill it share the room of one read.
void Engine::compute(const Piece& piece, PlanLimits limits, Worker& worker,
                     const Tile::Store& store) {
  const std::int64_t room = limits.read_size / 2;
  limits.read_size = room;
  worker.runner.staging().shrink_to(room);
  shared_.fresh_pages.fault_in(piece);
  // It is trusted only within this call, since the scratch may be freed between calls.
  std::optional<Tile> previous;
  std::int64_t held = room;
  Tile::cut(piece, room, [&](const Piece& cut, std::int64_t size) {
    if (size > held) previous.reset();
    held = std::max(held, size);
    Tile tile(cut, worker.scratch.take(held).data(), previous ? &*previous : nullptr);
    const Plan plan = plan_reads(std::move(tile.inputs), limits);
    for (const Read& read : plan.reads)
      worker.runner.run(read, *files_.get(read.file()), Caching::cached);
    for (const Piece& copy : plan.copies) worker.runner.mover().copy(copy, Caching::cached);
    tile.compute(store);
    previous = std::move(tile);
  });
}

void Engine::compute(std::span<const Tile> tiles) {
  const auto compute_one = [&](std::size_t worker, std::size_t i) {
    Mover& mover = workers_[worker].runner.mover();
    tiles[i].compute([&](const Piece& store) { mover.copy(store, Caching::cached); });
  };
  for_each(tiles.size(), threads_, compute_one, options_.pulse);
}

}  // namespace shardwright
