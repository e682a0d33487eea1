#pragma once

#include "runtime/jobs/save/save.h"
#include "runtime/state/union/union_cache.h"

namespace shardwright {

struct SavePlan;
class SettledTensors;

/// Puts the settled tensors back into a request that lacks them. That takes time, and is
/// left to the thread that writes.
using CompleteRequest = std::function<void(WriteRequest&)>;

/// The copy of a group's state that an asynchronous save writes, kept for the next such save.
///
/// A tensor is *settled* if only dicts lead to it, and no two ranks hold the same element of it.
/// The ranks have nothing to compare about such a tensor, so its part of the plan stays right until
/// some rank's state gets another outline. Only the rest of the state is planned in every save.
/// Elements are always copied anew, from where the given state has them.
class Snapshot {
 public:
  /// Collective. Plans a save, and copies this rank's share. The plan refers to the copy alone,
  /// which the next call overwrites. `whole` is the cache for planning a whole state.
  std::pair<SavePlan, CompleteRequest> take(const SaveTask& task, Engine& engine,
                                            UnionCache& whole);

 private:
  /// Of this rank's state in the last save. Empty if `settled_` may not be used again.
  std::string outline_;
  std::shared_ptr<const SettledTensors> settled_;
  Tensor settled_staging_;
  UnionCache rest_cache_;
  Tensor rest_staging_;
};

}  // namespace shardwright
