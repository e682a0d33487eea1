#pragma once

#include <string>

#include "formats/store/store.h"
#include "shard/catalog.h"

namespace shardwright {

/// Whether torch.distributed.checkpoint wrote, or began to write, into this directory.
bool is_dcp_directory(Store& files, const std::string& directory);

/// Whether this is the name of one rank's data or metadata in such a directory.
bool is_dcp_rank_file(std::string_view name);

/// Reads the metadata and the non-tensor items. The format is "dcp".
Catalog open_dcp(Store& files, const std::string& directory);

}  // namespace shardwright
