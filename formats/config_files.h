#pragma once

#include <map>
#include <string>

#include "formats/io/file_system.h"

namespace shardwright {

/// The integers and flags in a folder's `config.json` and `params.json`, if it has them, by their
/// dotted paths. The first file wins. An empty `folder` has none.
std::map<std::string, std::int64_t> read_config_numbers(FileSystem& files,
                                                        const std::string& folder);

}  // namespace shardwright
