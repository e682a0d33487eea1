#pragma once

#include <shardwright/audit.h>

#include "runtime/jobs/diff/tree_diff.h"
#include "runtime/jobs/open/open_folder.h"

namespace shardwright {

/// Collective. Opens the companions that both folders have. One that only one folder has is added
/// to `differences`, unless it is optional.
std::vector<TreePair> pair_companions(Job& job, const std::vector<Companion>& first,
                                      const std::vector<Companion>& second,
                                      std::vector<Difference>& differences);

}  // namespace shardwright
