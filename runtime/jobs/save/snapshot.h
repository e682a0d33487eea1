#pragma once

#include "runtime/jobs/save/save.h"
#include "runtime/state/union/union_cache.h"

namespace shardwright {

struct SavePlan;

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
  SavePlan take(const SaveTask& task, Engine& engine, UnionCache& whole);

 private:
  struct Settled {
    /// Over the copy.
    EntryPtr entry;
    /// Where the copies of this rank's shards lie, back to back.
    std::byte* copy = nullptr;
  };
  class Settler;

  /// Returns what is not settled of `own`, and appends the pieces that copy all the other tensors.
  Dict split(Dict& own, const Dict& skeleton, std::vector<bool>& is_copied,
             std::vector<Piece>& pieces) const;
  /// The reverse, for the union of what split() has left on the ranks.
  Dict join(Dict rest, const Dict& skeleton) const;

  /// Of this rank's state in the last save. Empty if nothing below may be used again.
  std::string outline_;
  /// The union's dicts. A settled tensor is its position in `settled_`, and other values are None.
  Dict skeleton_;
  std::vector<Settled> settled_;
  /// The `shardings` and `replicated` of the settled tensors.
  WriteRequest of_settled_;
  Tensor settled_staging_;
  UnionCache rest_cache_;
  Tensor rest_staging_;
};

}  // namespace shardwright
