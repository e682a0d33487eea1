#pragma once

#include "runtime/jobs/save/snapshot.h"
#include "runtime/state/union/union_cache.h"

namespace shardwright {

/// What one save of a group leaves for the next.
struct SaveMemory {
  /// That of a group of several ranks, or else of the calling thread: a process that saves alone
  /// passes a new group each time.
  static SaveMemory& of(const Group& group);

  UnionCache union_cache;
  Snapshot snapshot;
  /// For saves that go on behind the caller. Null if no second thread can reach the ranks.
  std::optional<std::shared_ptr<Communicator>> background;
};

/// Who writes what, with entries over the caller's own memory.
struct SavePlan {
  WriteRequest request;
  /// What is known before writing.
  SaveReport report;
  /// The tensors of which several ranks hold some element.
  std::unordered_set<const Entry*> with_replicas;
  /// A policy may make tensors of which no rank holds whole boxes. Then any rank writes any part,
  /// which it gets through the exchange, and `find_held` is what the writing Job needs for that.
  Holders holders = Holders::rank_of_shard;
  std::function<void(Piece&)> find_held = nullptr;
};

/// Collective. Unites the ranks' states and compares their replicas.
SavePlan plan_save(const SaveTask& task, Engine& engine, UnionCache& cache);

/// Gives the collective call that writes the plan, which any thread may make. Relative paths start
/// from the working directory of this moment. The job and the plan must outlive it.
std::function<SaveReport()> prepare_write(const SaveTask& task, Job& job, SavePlan& plan);

}  // namespace shardwright
