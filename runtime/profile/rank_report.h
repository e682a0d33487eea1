#pragma once

#include <nlohmann/json.hpp>

#include "runtime/profile/recording.h"

namespace shardwright::profile {

using Json = nlohmann::json;

inline std::int64_t number_at(const Json& object, const char* field) {
  return object.at(field).get<std::int64_t>();
}
inline const std::string& text_at(const Json& object, const char* field) {
  return object.at(field).get_ref<const std::string&>();
}

struct RankReport {
  MemoryUse use;
  /// A rank's item in summary.json, and under "detail" what only the graphs need.
  Json json;
};

/// Finds the growth, and names the stacks. The code that they lie in must still be loaded.
RankReport rank_report(const Recording& recording);

}  // namespace shardwright::profile
