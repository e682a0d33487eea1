#pragma once

#include <string>

#include "formats/io/file_system.h"
#include "shard/catalog.h"

namespace shardwright {

/// Whether torch.distributed.checkpoint wrote, or began to write, into this directory.
bool is_dcp_directory(FileSystem& files, const std::string& directory);

/// Reads the metadata and the non-tensor items. The format is "dcp".
Catalog open_dcp(FileSystem& files, const std::string& directory);

}  // namespace shardwright
