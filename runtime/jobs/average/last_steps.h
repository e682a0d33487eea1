#pragma once

#include <string>
#include <vector>

#include "formats/store/store.h"

namespace shardwright {

struct ChosenSteps {
  std::vector<std::string> paths;
  std::vector<std::string> warnings;
};

/// The newest `count` finished steps in a run folder, ours or another tool's, oldest
/// first. Throws if it has fewer.
ChosenSteps last_steps_of(Store& files, const std::string& run, std::size_t count);

}  // namespace shardwright
