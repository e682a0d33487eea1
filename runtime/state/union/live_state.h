#pragma once

#include "runtime/engine/job.h"
#include "runtime/state/union/united_state.h"

namespace shardwright {

/// The ranks' running states as a catalog's tree, whose entries are shards in their memory.
class LiveState {
 public:
  /// Collective. Teaches `job` to find this rank's shards, for as long as this lives.
  LiveState(Job& job, const std::function<Dict()>& state);
  LiveState(const LiveState&) = delete;
  LiveState& operator=(const LiveState&) = delete;

  const Value& root() const { return united_.root; }
  /// Collective.
  ReplicaFaults compare_replicas() const {
    return united_.compare_replicas(job_.group(), job_.engine());
  }

 private:
  Job& job_;
  UnitedState united_;
};

}  // namespace shardwright
