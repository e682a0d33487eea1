#pragma once

#include <map>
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

/// The cores that each rank of one host may use.
using CoresByRank = std::map<int, std::vector<int>>;

/// What a rank is told of its host.
struct PlaceOnHost {
  // These two are as in Topology.
  int local_rank = 0;
  int threads = 1;
  int ranks = 1;
  bool are_consecutive = true;
};

/// By rank.
std::map<int, PlaceOnHost> share_host(const CoresByRank& host);

}  // namespace shardwright
