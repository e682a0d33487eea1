#pragma once

#include <string>
#include <vector>

#include <shardwright/audit.h>

#include "runtime/engine/job.h"

namespace shardwright {

/// Two trees to compare. Their differences are named with `prefix`, such as "optimizer.pt:".
struct TreePair {
  std::string prefix;
  Value first;
  Value second;
};

/// Collective. Adds the differences of each pair to `report`, and counts the tensors. The ranks
/// share the work by bytes, so they need the same trees, and the same `origin` to show it.
void diff_trees(Job& job, const std::vector<TreePair>& trees, const std::string& origin,
                const DiffOptions& options, DiffReport& report);

}  // namespace shardwright
