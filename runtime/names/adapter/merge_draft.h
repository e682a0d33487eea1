#pragma once

#include "runtime/names/adapter/base_weights.h"
#include "runtime/names/adapter/stated_ties.h"
#include "shard/fail.h"

// What the stages of a merge share. merge.cpp starts a draft and commits it, so that a stage which
// refuses the adapter leaves the catalog as it was.
namespace shardwright {

/// A tensor of the result.
struct MergedWeight {
  Leaf* leaf = nullptr;  ///< Null if the catalog lacks it.
  std::string name;
  /// Weights with the same `stored` are tied in the base. It is null for a new module's.
  EntryPtr stored;
  EntryPtr entry;
  std::vector<std::string> sources;
  /// Whether the change is to this module only, and not to the tensor that others may share.
  bool is_changed_alone = false;
};

struct MergeDraft {
  /// The adapter, the leaves and the configuration must outlive it.
  MergeDraft(const Adapter& adapter, const Leaves& leaves,
             const std::map<std::string, ConfigValue>& config)
      : adapter(adapter), base(leaves, adapter), ties(config) {}

  /// By the adapter's name for it.
  MergedWeight& weight(const std::string& name) {
    Leaf* leaf = base.find(name);
    return weights.at(leaf != nullptr ? leaf->name : base.name_for(name));
  }

  /// Gives the second the entry of the first, and has the job check that they were equal.
  void tie(const MergedWeight& first, MergedWeight& second) {
    equalities.push_back(
        {first.entry, second.entry,
         fmt::format("{}: {} and {} are tied, but the adapter makes them differ",
                     printable(adapter.path), quote(first.name), quote(second.name))});
    second.entry = first.entry;
  }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> why, Args&&... args) const {
    fail<MismatchError>("{}: the adapter cannot be merged: {}", printable(adapter.path),
                        fmt::format(why, std::forward<Args>(args)...));
  }

  const Adapter& adapter;
  BaseWeights base;
  StatedTies ties;
  /// By their names in the catalog.
  std::map<std::string, MergedWeight> weights;
  std::vector<Equality> equalities;
  std::vector<std::string> warnings;
};

/// Adds each of the adapter's low-rank updates to its weight; see add_updates.cpp.
void add_updates(MergeDraft& draft);

/// Keeps or ends the ties of the weights that have changed; see settle_ties.cpp. Returns whether
/// the configuration must now say that there are none.
bool settle_ties(MergeDraft& draft);

}  // namespace shardwright
