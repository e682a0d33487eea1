#pragma once

#include <map>
#include <string>

#include "formats/store/store.h"
#include "shard/catalog.h"

namespace shardwright {

/// The values in a folder's `config.json` and `params.json`, if it has them, by their dotted paths.
/// The first file wins, unless it has null. An empty `folder` has none.
std::map<std::string, ConfigValue> read_config_values(Store& files, const std::string& folder);

}  // namespace shardwright
