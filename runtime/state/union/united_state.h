#pragma once

// runtime/state/union/ makes one state of the parts that the ranks hold: one tree, and for each
// element one rank that stands for it. Saves, resharding and comparisons of live states begin so.
// It may use names/, group/ and the engine. Start with UnitedState, below.

#include "runtime/engine/job.h"
#include "runtime/state/union/rank_state.h"
#include "runtime/state/union/union_cache.h"

namespace shardwright {

/// A tensor of the union of the ranks' states, as this rank has it.
struct UnitedTensor {
  std::string name;
  std::shared_ptr<const TensorNote> note;
  /// This rank's Tensor or ShardedTensor, or None.
  Value own;
  /// What stands for it in the tree.
  EntryPtr entry;

  std::vector<LocalShard> own_shards() const;
};

/// The tensors whose replicas differ.
struct ReplicaFaults {
  std::vector<std::string> buffers;
  std::vector<std::string> others;
  /// Between which the others differ, as in "ranks 0-2".
  std::string ranks;

  std::vector<std::string> names() const;
  /// Throws MismatchError, starting with "cannot `verb`", unless they are all buffers.
  void require_only_buffers(std::string_view verb) const;
  /// A warning about the buffers, if there are any.
  void warn(std::vector<std::string>& warnings) const;
};

/// The union of what the ranks hold. The tree is the same on every rank, and so is the order of
/// `tensors`.
struct UnitedState {
  /// Collective. Calls `state` once, and `make_entry` for each tensor, with its position.
  /// Only a save has a `cache`, and only its tree keeps large plain values packed.
  UnitedState(Communicator& group, Engine& engine, const std::function<Dict()>& state,
              const std::function<EntryPtr(std::size_t, const UnitedTensor&)>& make_entry,
              UnionCache* cache = nullptr);

  /// Collective. Compares checksums.
  ReplicaFaults compare_replicas(Communicator& group, Engine& engine) const;

  Value root;
  std::vector<UnitedTensor> tensors;
  /// Whether the cache had the union.
  bool is_reused = false;
};

}  // namespace shardwright
