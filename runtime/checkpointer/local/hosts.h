#pragma once

#include <string>
#include <vector>

#include "runtime/group/communicator.h"

namespace shardwright {

/// Which ranks share a host, and so which keep the copies of each other's shards.
class Hosts {
 public:
  /// `names` are those of the ranks' hosts. Hosts are numbered in the order of their lowest ranks.
  explicit Hosts(const std::vector<std::string>& names);
  /// Collective.
  static Hosts of(Communicator& group);

  int count() const { return static_cast<int>(ranks_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& ranks_on(int host) const { return ranks_[host]; }
  /// By rank, the shards of other hosts that it keeps, so that `copies` hosts have each shard.
  std::vector<std::vector<int>> place_copies(int copies) const;

 private:
  std::vector<int> host_of_;
  std::vector<std::vector<int>> ranks_;
};

/// Whether this rank acts for its host. The group's topology must be known.
inline bool leads_host(Communicator& group) { return group.topology().local_rank == 0; }

}  // namespace shardwright
