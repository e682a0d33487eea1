#pragma once

#include <map>
#include <string>

#include "shard/catalog.h"

namespace shardwright {

/// The ReadConfig of every policy.
std::map<std::string, ConfigValue> read_model_config(const std::string& folder);

}  // namespace shardwright
