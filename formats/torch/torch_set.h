#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/safetensors/header.h"
#include "formats/store/store.h"
#include "shard/catalog.h"

// Checkpoints that are several torch.save files.
namespace shardwright {

/// Of the names in a directory, those that may be the torch.save files of a job's ranks.
std::vector<std::string> torch_rank_names(const std::vector<std::string>& names);
/// Joins files, in any order, that each rank saved its ShardedTensors or DTensors in. The format is
/// "torch-sharded". Errors about the set as a whole start with `origin`.
Catalog open_torch_ranks(Store& files, const std::vector<std::string>& paths,
                         const std::string& origin);
/// A single torch.save file. One that holds only a part of some tensor is a FormatError.
Catalog open_lone_torch_file(Store& files, const File& file);

/// The files that an index such as pytorch_model.bin.index.json lists. The format is "hf".
Catalog open_torch_index(Store& files, const File& index,
                         std::span<const safetensors::WeightPlace> places);

}  // namespace shardwright
