#pragma once

#include <string>
#include <vector>

namespace shardwright {

/// This process's host and the cores that it may run on, for share_cores().
std::string describe_cores();

/// For each rank, given each one's description, how many threads it should run: every core is
/// split evenly among the ranks of its host that may use it.
std::vector<int> share_cores(const std::vector<std::string>& descriptions);

}  // namespace shardwright
