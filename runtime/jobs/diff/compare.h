#pragma once

#include <string>
#include <vector>

#include <shardwright/checkpoint.h>

namespace shardwright {

struct StateDifference {
  /// Empty if the ranks could not even unite their states.
  std::string name;
  std::string sentence;
};

// Both are collective, and give every rank the same sentences: one for each name that only one side
// has, or whose dtype, shape, bits or plain value differ, whatever the shardings and devices.

/// Replicas that differ within a state count as a difference too.
std::vector<StateDifference> compare_states(const Dict& first, const Dict& second,
                                            const Group& group);
/// The options' policy applies to the checkpoint.
std::vector<StateDifference> compare_with_checkpoint(const Dict& state, const std::string& path,
                                                     const LoadOptions& options);

}  // namespace shardwright
