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

using MakeWriter = std::function<std::unique_ptr<Writer>(const WriteRequest&)>;

/// Writes and commits a checkpoint, or leaves the destination as it was. It sets the request's id
/// and options; every rank passes an otherwise equal one. What it refers to must outlive it.
class WriteJob {
 public:
  /// Without `make_writer`, the options' format decides. `head` is what the report starts from.
  WriteJob(FileSystem& files, Engine& engine, WriteRequest& request, SaveOptions options,
           Holders holders, MakeWriter make_writer, SaveReport head);

  /// Collective. The three steps below.
  SaveReport run(Communicator& group);

  /// Collective. Makes the files.
  void begin(Communicator& group);
  /// Writes and syncs this rank's bytes, on any thread. The result is for commit().
  std::string fill();
  /// Collective. `filled` gives what fill() does.
  SaveReport commit(Communicator& group, const Communicator::Work& filled);

 private:
  void create_files(Communicator& group);
  std::string publish(const std::vector<std::string>& filled);
  void abandon() noexcept;

  FileSystem& files_;
  Engine& engine_;
  WriteRequest& request_;
  SaveOptions options_;
  Holders holders_;
  MakeWriter make_writer_;
  SaveReport report_;
  int rank_;
  int ranks_;
  std::unique_ptr<Writer> writer_;
  std::vector<std::int64_t> sizes_;
  /// On rank 0.
  std::vector<std::string> receipts_;
};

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
