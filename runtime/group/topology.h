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

/// Where a process runs.
struct HostCores {
  std::string host;
  /// The cores that it may use.
  std::vector<int> cores;
};

std::string host_name();
HostCores own_host_cores();

/// For each rank, given where each one runs.
std::vector<Topology> find_topology(const std::vector<HostCores>& ranks);

}  // namespace shardwright
