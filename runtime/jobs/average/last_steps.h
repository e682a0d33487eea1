#pragma once

#include <string>
#include <vector>

#include "formats/store/store.h"

namespace shardwright {

/// The paths of the newest `count` finished steps in a run folder, ours or another tool's, oldest
/// first. Throws if it has fewer.
std::vector<std::string> last_steps_of(Store& files, const std::string& run, std::size_t count);

}  // namespace shardwright
