#pragma once

#include <shardwright/audit.h>

#include "runtime/engine/job.h"
#include "runtime/jobs/open/open_folder.h"

namespace shardwright {

/// Two trees to compare. Their differences are named with `prefix`, such as "optimizer.pt:".
struct TreePair {
  std::string prefix;
  Value first;
  Value second;
};

/// Collective. Opens the companions that both folders have. One that only one folder has is added
/// to `differences`, unless it is optional.
std::vector<TreePair> pair_companions(Job& job, const std::vector<Companion>& first,
                                      const std::vector<Companion>& second,
                                      std::vector<Difference>& differences);

}  // namespace shardwright
