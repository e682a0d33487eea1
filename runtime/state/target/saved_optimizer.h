#pragma once

#include <unordered_map>

#include "runtime/names/optimizer/param_groups.h"
#include "runtime/names/policy/policy_rules.h"
#include "runtime/state/target/saved_index.h"

namespace shardwright {

/// An optimizer of the checkpoint, brought into PyTorch's usual form.
struct OptimizerInFile {
  using Nodes = std::vector<SavedIndex::Node*>;

  std::string name;
  Value groups;
  /// Those that the groups list.
  std::vector<GroupedParameter> parameters;
  Dict state;
  /// False if the groups only list the state's keys, since the checkpoint has none.
  bool has_settings = true;
  /// Whether it was saved as keys such as "state.fc.weight.exp_avg". Rules do not know that form.
  bool is_flat = false;
  Nodes group_nodes;
  /// By the name of a key of `state`.
  std::unordered_map<std::string, Nodes> state_nodes;
};

/// The optimizer that was saved under `name`: nested, flattened as torch.distributed.checkpoint can
/// do it, or without its groups. Nothing if there is none, or if its groups do not list their
/// parameters. `own_groups` are the target's, and must list theirs.
std::optional<OptimizerInFile> find_optimizer(const std::string& name, const Value& own_groups,
                                              SavedIndex& saved, const PolicyRules& policy);

}  // namespace shardwright
