#pragma once

#include <vector>

#include "shard/entry.h"

namespace shardwright {

/// A piece, or a cut of one, with the bytes of the file that are fetched for it: its own, and
/// those around them that its checksum or frame needs.
struct ReadPart {
  Piece piece;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  /// Whether those bytes are exactly what the target should hold.
  bool is_verbatim() const;
};

/// One request to a file, and the parts that it serves, in file order.
struct Read {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::vector<ReadPart> parts;

  const SourceFile& file() const { return *parts.front().piece.source.file; }
};

/// Plain data that says how to fill some memory. Its steps may run in any order, or at once.
struct Plan {
  std::vector<Read> reads;    ///< By file, then by offset.
  std::vector<Piece> copies;  ///< From memory.
  /// The reads for each of these are planned when its turn comes.
  std::vector<Piece> computed;
  std::int64_t bytes_needed = 0;
  /// What the computed pieces will read, once Engine::prepare() has looked ahead.
  std::int64_t bytes_for_computed = 0;

  /// The reads are numbered first, then the copies, and then the computed pieces.
  std::size_t steps() const { return reads.size() + copies.size() + computed.size(); }
  std::int64_t bytes_read() const;
};

struct PlanLimits {
  /// No read is longer, unless one checksum block, one frame, or one summed row with its gap is.
  std::int64_t read_size = std::int64_t{4} << 20;
  /// Unwanted bytes up to this many are read rather than skipped with another request.
  std::int64_t merge_gap = std::int64_t{64} << 10;
  /// Partial sums join up only where one read ends just as another begins. So a column slice under
  /// one checksum reads its rows whole. Or, if the file has been cut into stripes of this size, it
  /// reads its stripe whole.
  std::int64_t stripe = 0;
  /// Whether a long run gets a request of its own, straight into the target. That saves a copy, but
  /// what lies beside it then takes further requests.
  bool avoids_staging = true;
};

/// Appends the pieces of a box, which may be empty, labelled with `name`. Throws FormatError if
/// the entry is defective or leaves an element out.
void collect_pieces(const Entry& entry, std::string_view name, const Box& box,
                    const Destination& destination, std::vector<Piece>& pieces);

/// Cuts large pieces and merges near ones. A piece that is still framed is read with its whole
/// frame.
Plan make_plan(std::vector<Piece> pieces, const PlanLimits& limits);

}  // namespace shardwright
