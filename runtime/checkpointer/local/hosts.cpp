#include "runtime/checkpointer/local/hosts.h"

#include <map>

namespace shardwright {

Hosts::Hosts(const std::vector<std::string>& names) {
  std::map<std::string_view, int> numbers;
  for (int rank = 0; rank < std::ssize(names); ++rank) {
    const auto [known, is_new] = numbers.emplace(names[rank], count());
    if (is_new) ranks_.emplace_back();
    host_of_.push_back(known->second);
    ranks_[known->second].push_back(rank);
  }
}

Hosts Hosts::of(Communicator& group) {
  group.topology();
  return Hosts(group.all_gather("finding the hosts", [&] { return group.host(); }));
}

// Hosts that are next to each other often share a rack, and fail together. So the copies lie as far
// apart as they can.
std::vector<std::vector<int>> Hosts::place_copies(int copies) const {
  std::vector<std::vector<int>> kept(host_of_.size());
  std::vector<std::size_t> turns(count());
  for (int copy = 1; copy < copies; ++copy) {
    for (int host = 0; host < count(); ++host) {
      const int partner = (host + copy * (count() / copies)) % count();
      const std::vector<int>& keepers = ranks_[partner];
      for (const int shard : ranks_[host])
        kept[keepers[turns[partner]++ % keepers.size()]].push_back(shard);
    }
  }
  return kept;
}

}  // namespace shardwright
