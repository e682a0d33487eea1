#pragma once

#include <string>
#include <vector>

namespace shardwright {

/// Where a rank stands among the others.
struct Topology {
  int hosts = 1;
  /// Its position among the ranks of its host.
  int local_rank = 0;
  /// How many it should run: every core is split evenly among the ranks of its host that may use
  /// it.
  int threads = 1;
};

std::string host_name();
/// This process's host and the cores that it may run on.
std::string describe_place();

/// For each rank, given each one's description.
std::vector<Topology> find_topology(const std::vector<std::string>& descriptions);

}  // namespace shardwright
