#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/common/writer.h"

// Which files of a directory belong to a checkpoint there, going by its own index.
namespace shardwright {

struct CheckpointFiles {
  /// As for writing, or "bin" for a Transformers model in torch.save files. Empty for none.
  std::string format;
  /// The names, in the order in which to take the files away: the index comes first.
  std::vector<std::string> names;
  /// The index cannot be read, so there may be more files.
  bool is_damaged = false;
};

/// Those of every checkpoint among a directory's sorted `names` that has an index.
std::vector<CheckpointFiles> indexed_checkpoints(Store& files, const std::string& directory,
                                                 const std::vector<std::string>& names);

/// What a write of `format` replaces among the sorted `names` of its destination: the checkpoint
/// of that format; failing that, the one that is being converted, or the only one with an index.
CheckpointFiles replaced_checkpoint(Store& files, const WriteRequest& request,
                                    std::string_view format, const std::vector<std::string>& names);

/// The native checkpoint among a directory's sorted `names`.
CheckpointFiles native_checkpoint(Store& files, const std::string& directory,
                                  const std::vector<std::string>& names);

/// The name of a rank's file in "torch-sharded".
std::string rank_file_name(std::size_t rank);
/// What the files of that format but rank 0's have for an annex.
inline constexpr std::string_view kAnnexOfLaterRanks = "in rank 0's file";

}  // namespace shardwright
