#pragma once

#include <shardwright/checkpoint.h>

#include "formats/writer.h"
#include "runtime/engine/job.h"

namespace shardwright {

/// Which rank can produce which bytes.
enum class Holders {
  any_rank,       ///< The entries are in files: ranks take equal shares of the bytes.
  rank_of_shard,  ///< They are in memory: rank i has the boxes of shard i.
};

/// Collective. Writes and commits a checkpoint, or leaves the destination as it was. Sets the
/// request's id and options; every rank passes an otherwise equal one.
SaveReport write_checkpoint(FileSystem& files, Engine& engine, WriteRequest& request,
                            const SaveOptions& options, Holders holders);

/// Spreads what any of several shards could store, by the bytes given to each so far.
class Balancer {
 public:
  explicit Balancer(int shards) : loads_(shards) {}
  /// The candidate with the least, which is then charged `bytes`.
  int pick(std::span<const int> candidates, std::int64_t bytes);
  /// A sharding that stores a whole tensor in one shard.
  static Sharding only(int shard) { return {Mesh({1}, {shard}), {Replicate{}}}; }

 private:
  std::vector<std::int64_t> loads_;
};

}  // namespace shardwright
