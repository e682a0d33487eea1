#pragma once

#include <string>

#include "tests/simulation/simulated_ranks.h"

namespace shardwright::test {

struct JobTraffic {
  Traffic save;
  Traffic load;
  /// By shared reads, of the sharded tensors alone, on a mesh with four replicas.
  Traffic shared_load;
};

/// Simulates a save of a small, regularly sharded state in the native format, and its loads on
/// three quarters as many ranks. Gives the counts of the busiest rank, which include starting the
/// group. A host has 8 ranks, and `path` seems to them to be on a network file system. `ranks` is a
/// multiple of 32. Throws if either call fails, or if a loaded value is wrong.
JobTraffic simulate_regular_job(int ranks, const std::string& path, bool interleaves_hosts = false);

}  // namespace shardwright::test
