#pragma once

#include "runtime/engine/exchange/fetcher.h"
#include "runtime/state/union/united_state.h"

namespace shardwright {

/// The ranks' running states as a catalog's tree, whose entries are shards in their memory.
class LiveState {
 public:
  /// Collective. Teaches `fetcher` to find this rank's shards, for as long as this lives.
  LiveState(Fetcher& fetcher, const std::function<Dict()>& state);
  LiveState(const LiveState&) = delete;
  LiveState& operator=(const LiveState&) = delete;

  const Value& root() const { return united_.root; }
  /// Collective.
  ReplicaFaults compare_replicas() const {
    return united_.compare_replicas(fetcher_.group(), fetcher_.engine());
  }

 private:
  Fetcher& fetcher_;
  UnitedState united_;
};

}  // namespace shardwright
