#pragma once

#include <shardwright/module.h>

#include "runtime/names/match/saved_index.h"
#include "runtime/state/target/hosted.h"
#include "runtime/state/target/matching.h"

namespace shardwright {

/// A module of the target, and the nodes that were matched to the keys of its state dict.
struct ModuleScope {
  std::string name;
  /// Exactly one of these two is set.
  Module* module = nullptr;
  HostedModule* hosted = nullptr;
  std::vector<std::pair<std::string, SavedIndex::Node*>> keys;
};

/// A tensor that a hook has had loaded from another key than its own.
struct Renamed {
  std::string name;
  const SavedIndex::Node* saved = nullptr;
};

/// Hands the module's share of the checkpoint to its pre-hooks, under the names that the module
/// uses, then binds what they and the module ask for. All scopes' keys must already be taken.
std::vector<Renamed> match_module(const ModuleScope& scope, SavedIndex& saved,
                                  const MatchContext& context, Matching& matching);

}  // namespace shardwright
