#pragma once

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "runtime/engine/local/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// What the ranks must know of each other's reads to choose who reads what.
struct ReadSurvey {
  /// The lowest of the ranks that this is about.
  int rank = 0;
  ReadMode mode = ReadMode::automatic;
  /// The least of any rank.
  std::int64_t stripe = 0;
  std::int64_t memory = 0;

  /// The stored bytes that all ranks' computed pieces are made from.
  std::int64_t computed_bytes = 0;

  // Whether it is so on any rank.
  bool has_held = false;  ///< A source is in another rank's memory.
  bool has_large_frame = false;
  bool has_gpu = false;           ///< A target is on a GPU.
  bool has_network_file = false;  ///< A file may be on a network that the ranks each reach.
  bool has_remote_file = false;   ///< A file is behind a URL, and is not in a cache on this host.

  /// The files that some rank needs and cannot see.
  std::set<std::string> hidden;

  auto fields() {
    return std::tie(rank, mode, stripe, memory, computed_bytes, has_held, has_large_frame, has_gpu,
                    has_network_file, has_remote_file, hidden);
  }
};

/// Whether ranks should read the header of this piece's frame together. A compressed frame is left
/// to its one reader, since finding its header means decoding all of it.
bool has_large_frame(const Piece& piece);

/// Collective. `pieces` gives those of this rank. Throws UsageError if the ranks' modes differ.
ReadSurvey survey_reads(Communicator& group, Stores stores, Engine& engine, ReadMode mode,
                        const std::function<const std::vector<Piece>&()>& pieces);

inline constexpr std::string_view kPlanningReads = "planning the reads";

}  // namespace shardwright
