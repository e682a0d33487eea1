#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include <shardwright/sharding.h>

namespace shardwright {

/// Spreads what any of several shards could store, by the bytes given to each so far.
class Balancer {
 public:
  explicit Balancer(int shards) : loads_(shards) {}

  /// The candidate with the least, which is then charged `bytes`.
  int pick(std::span<const int> candidates, std::int64_t bytes) {
    const int least = std::ranges::min(candidates, {}, [&](int shard) { return loads_[shard]; });
    loads_[least] += bytes;
    return least;
  }
  /// A sharding that stores a whole tensor in one shard.
  static Sharding only(int shard) { return {Mesh({1}, {shard}), {Replicate{}}}; }

 private:
  std::vector<std::int64_t> loads_;
};

}  // namespace shardwright
