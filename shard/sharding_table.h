#pragma once

#include <unordered_map>
#include <vector>

#include <shardwright/sharding.h>

#include "shard/binary.h"

namespace shardwright {

/// Numbers the shardings of many tensors, storing each distinct one once. Checkpoints hold this
/// encoding, so it may only gain new kinds.
class ShardingTable {
 public:
  /// The number of `sharding`: that of an equal one added before, or the next.
  std::size_t add(const Sharding& sharding);
  void encode(BinaryWriter& out) const;
  /// The shardings by number. They are well formed, but not checked against any tensor's shape.
  static std::vector<Sharding> decode(BinaryReader& in);

 private:
  std::vector<std::string> encoded_;
  std::unordered_map<std::string, std::size_t> numbers_;
};

}  // namespace shardwright
