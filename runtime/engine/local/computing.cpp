// How an engine fills computed pieces whose inputs it can reach itself.
#include "runtime/engine/local/engine.h"

namespace shardwright {
namespace {

// A sum does little with many bytes. It is quickest if a tile has so few of each input that they
// are still in the core's cache after the read.
constexpr std::int64_t kCachedTerm = std::int64_t{128} << 10;

// Checksums cost more in small reads, which are widened to blocks, or each noted in the ledger.
bool is_sum_of_plain_files(const Piece& piece) {
  bool is_plain = std::holds_alternative<WeightedSum>(piece.source.computed->kernel);
  if (!is_plain) return false;
  for_each_stored(piece, [&](const Piece& input) {
    is_plain =
        is_plain && !input.source.frame && input.source.checksum.kind == Checksum::Kind::none;
  });
  return is_plain;
}

}  // namespace

// The scratch and the reads that fill it share the room of one read. If there is an input for the
// threads to share, each gives up a quarter of that room for it.
void Engine::compute(const Piece& piece, PlanLimits limits, Worker& worker,
                     const Tile::Store& store, bool is_of_batch) {
  const Computation& computation = *piece.source.computed;
  const bool shares = std::holds_alternative<LowRankUpdate>(computation.kernel);
  std::int64_t room = limits.read_size / 8 * (shares ? 3 : 4);
  if (files_.limits().in_flight == 1 && is_sum_of_plain_files(piece))
    room = std::min(room, kCachedTerm * std::ssize(computation.inputs));
  limits.read_size = room;
  worker.runner.staging().shrink_to(room);
  worker.scratch.shrink_to(room);
  const auto read = [&](std::vector<Piece> pieces) {
    const Plan plan = plan_reads(std::move(pieces), limits);
    for (const Read& one : plan.reads)
      worker.runner.run(one, *files_.get(one.file()), Caching::cached);
    for (const Piece& copy : plan.copies) worker.runner.mover().copy(copy, Caching::cached);
  };
  const auto share = [&](const Box& of_result) {
    const std::int64_t spare = options_.memory - 2 * read_size_ * std::ssize(workers_);
    return shared_inputs_.get(piece.source.computed, computation.input_boxes(of_result)[0],
                              std::max(spare, options_.memory / 8), [&](const SharedInput& input) {
                                std::vector<Piece> pieces;
                                collect_pieces(*computation.inputs[0], piece.name, input.box,
                                               destination_in(input.elements), pieces);
                                read(std::move(pieces));
                              });
  };
  std::shared_ptr<const SharedInput> shared;
  // A batch may start in the middle of a row, so its pieces do not tell which columns will follow.
  if (shares && is_of_batch) shared = share(Box::whole(computation.shape));
  if (shares && !shared) shared = share(computed_box(piece));
  shared_.fresh_pages.fault_in(piece);
  Tile::cut(piece, room, shared.get(), [&](const Piece& cut, std::int64_t size) {
    Tile tile(cut, worker.scratch.take(std::max(size, room)).data(), shared.get());
    read(std::move(tile.inputs));
    tile.compute(store);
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
