#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/store/store.h"

namespace shardwright {

/// What a configuration file has under one name.
struct ConfigValue {
  /// Set for an integer, and for a flag as 0 or 1.
  std::optional<std::int64_t> number;
  bool is_null = false;
  /// For messages about anything else: what it is, such as `the text "2"`, and its file's path.
  std::string description;
  std::string path;
};

/// The values in a folder's `config.json` and `params.json`, if it has them, by their dotted paths.
/// The first file wins, unless it has null. An empty `folder` has none.
std::map<std::string, ConfigValue> read_config_values(Store& files, const std::string& folder);

}  // namespace shardwright
