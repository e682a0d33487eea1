#pragma once

#include <string>
#include <vector>
#include "formats/common/format.h"

// Checkpoints that are several torch.save files.
namespace shardwright {

/// Joins files, in any order, that each rank saved its ShardedTensors or DTensors in. The format is
/// "torch-sharded". Errors about the set as a whole start with `origin`.
Catalog open_torch_ranks(const OpenContext& context, const std::vector<std::string>& paths,
                         const std::string& origin);
/// A single torch.save file. One that holds only a part of some tensor is a FormatError.
Catalog open_lone_torch_file(const OpenContext& context, const File& file);
/// Whether a file's name has the word "rank" and then a number.
bool names_a_rank(std::string_view name);

/// The name that a write gives to a rank's file.
std::string rank_file_name(std::size_t rank);
/// What the written files but rank 0's have for an annex.
inline constexpr std::string_view kAnnexOfLaterRanks = "in rank 0's file";
/// The files of such names that are one checkpoint. They have no index, so their content must show
/// it, except that the first `least` of them count in any case.
CheckpointFiles find_rank_checkpoint(const Directory& directory, std::int64_t least = 0);

std::unique_ptr<Writer> make_torch_sharded_writer(const WriteRequest& request,
                                                  const Formats& formats);

}  // namespace shardwright
