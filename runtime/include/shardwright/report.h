#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <shardwright/box.h>
#include <shardwright/dtype.h>

namespace shardwright {

/// Who reads the bytes that several ranks need. In any mode, a rank that cannot see a file gets its
/// bytes from one that can.
enum class ReadMode {
  automatic,  ///< Shared if ranks on several hosts would read the same bytes over a network.
  direct,     ///< Each rank reads all that it needs.
  shared,     ///< One rank reads each byte, and passes it on.
};

/// What one rank's part of a load cost.
struct RankCost {
  std::int64_t bytes_needed = 0;      ///< Stored bytes of the elements that the rank wanted.
  std::int64_t bytes_read = 0;        ///< Bytes that it fetched from files, for itself or others.
  std::int64_t bytes_unverified = 0;  ///< Payload among those that no checksum covered.
  std::int64_t reads = 0;             ///< Read requests.
  std::int64_t files_opened = 0;      ///< Files that the payload came from.
  double seconds = 0;                 ///< From opening the checkpoint to the rank's last byte.
  std::int64_t bytes_sent = 0;        ///< Payload passed on to other ranks.
  std::int64_t bytes_received = 0;
};

/// Where the bytes of a Checkpointer's resume came from, summed over all ranks.
struct ByteOrigins {
  std::int64_t own_host = 0;     ///< The local steps on the disk of the rank's own host.
  std::int64_t other_hosts = 0;  ///< Those on other hosts' disks.
  std::int64_t run_folder = 0;
};

/// What a load did. The lists of names describe this rank's target, except `unused` and
/// `unexpected`, which are the same on every rank, as `ranks` and `total` are.
struct LoadReport {
  /// The largest group for which `ranks` is filled.
  static constexpr int kMostListedRanks = 64;

  struct Match {
    std::string name;        ///< In the target.
    std::string saved_name;  ///< In the file.
  };
  struct Resize {
    std::string name;
    Shape from;
    Shape to;
  };
  struct Cast {
    std::string name;
    DType from;
    DType to;
    bool narrows;  ///< Whether values may have been rounded.
  };

  std::string format;
  std::int64_t tensors = 0;             ///< How many tensor names were loaded.
  std::vector<Match> through_wrappers;  ///< Matched by adding or removing wrappers.
  std::vector<Match> through_rules;     ///< Matched under a name that a rule gave.
  std::vector<Resize> resized;          ///< Took the saved shape.
  std::vector<Cast> cast;               ///< Changed dtype on the way.
  std::vector<std::string> kept;        ///< Left as they were, by the policy's `keep`.
  std::vector<std::string> missing;     ///< Not in the checkpoint, which the policy allowed.
  std::vector<std::string> unexpected;  ///< Wanted by no rank, which the policy allowed.
  std::vector<std::string> unused;      ///< In the checkpoint beside what the target names.
  std::vector<std::string> warnings;    ///< Sentences for a person. Rank 0 has all ranks'.
  /// By rank. Empty in a group of over kMostListedRanks, where `own` and `total` must do.
  std::vector<RankCost> ranks;
  /// The mode that was taken, never `automatic`. The same on every rank, as `transports` is.
  ReadMode read = ReadMode::direct;
  /// What carried payload between ranks: any of "mpi", "tcp" and "nccl".
  std::vector<std::string> transports;
  RankCost own;    ///< This rank's.
  RankCost total;  ///< The sums over all ranks, and the seconds of the slowest.
  /// The checkpoint's weights that were dequantised, and those that an adapter was merged into.
  std::vector<std::string> dequantized;
  std::vector<std::string> merged;
  /// All zero unless the load resumed a step of a run. The same on every rank.
  ByteOrigins origins;
};

/// What a save or a conversion did. The same on every rank, times apart.
struct SaveReport {
  std::string format;
  std::int64_t tensors = 0;  ///< How many tensor names were written.
  std::int64_t files = 0;    ///< Files that hold payload.
  std::int64_t bytes_written = 0;
  std::int64_t bytes_read = 0;        ///< By a conversion, over all ranks.
  std::int64_t bytes_unverified = 0;  ///< Payload among those that no checksum covered.
  double seconds = 0;
  double stall_seconds = 0;  ///< For how many of those a save kept its caller waiting.
  bool reused_plan = false;  ///< Whether the state had the structure of the group's last save.
  /// Buffers that differed between ranks; the lowest rank's were saved.
  std::vector<std::string> differing_buffers;
  std::vector<std::string> warnings;  ///< Sentences for a person.
  /// The tensors whose dtype a conversion changed.
  std::vector<LoadReport::Cast> cast;
  /// As in LoadReport.
  std::vector<std::string> dequantized;
  std::vector<std::string> merged;
  /// Of `bytes_written`, those that an interrupted run of the same conversion had written already.
  std::int64_t bytes_resumed = 0;
  /// The paths of the checkpoints that average() took, in the order of their weights.
  std::vector<std::string> averaged;
};

}  // namespace shardwright
