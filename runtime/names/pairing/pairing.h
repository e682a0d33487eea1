#pragma once

#include <unordered_map>

#include "runtime/names/match/saved_index.h"
#include "runtime/names/match/wrappers.h"
#include "runtime/names/optimizer/optimizer.h"
#include "runtime/names/policy/policy_rules.h"

// Deciding what a target's optimizer gets from a saved one. An optimizer cannot be matched name by
// name like a model: its state may be keyed by position, its groups may come in another order, and
// before its first step it has no state to match. So a load takes three steps, in this file's
// order:
//
// 1. find_optimizer() finds the saved optimizer, and brings it into PyTorch's usual form.
// 2. pair_parameters() decides which saved parameter each of the target's is.
// 3. pair_state() gives each parameter its saved state, and each group its saved settings.
//
// State given to the wrong parameter would load without an error and ruin the training, so a
// pairing that the checkpoint casts doubt on is refused. Nothing here changes the target; that is
// the job of runtime/state/target/match_optimizer.cpp. This folder uses match/, optimizer/ and
// policy/.
namespace shardwright {

/// An optimizer of the checkpoint, brought into PyTorch's usual form.
struct OptimizerInFile {
  using Nodes = std::vector<SavedIndex::Node*>;

  std::string name;
  Value groups;
  /// Those that the groups list.
  Parameters parameters;
  /// The catalog's own, if that has the usual form.
  std::shared_ptr<const Dict> state;
  /// False if the checkpoint has no groups. `groups` is then made up, and only lists the keys.
  bool has_settings = true;
  /// Whether it was saved as keys such as "state.fc.weight.exp_avg". State in that form does not
  /// follow its parameter through a rule.
  bool is_flat = false;
  /// Its kParameterOrderAttribute, or empty.
  std::string order;
  /// The nodes of the checkpoint that `groups` was made from.
  Nodes group_nodes;
  /// The same for `state`, by key_name() of its keys.
  std::unordered_map<std::string, Nodes> state_nodes;
};

/// The optimizer that was saved under `name`: nested, flattened as torch.distributed.checkpoint can
/// do it, or without its groups. Nothing if there is none, or if its groups do not list their
/// parameters. `own_groups` are the target's, and must list theirs.
std::optional<OptimizerInFile> find_optimizer(const std::string& name, const Value& own_groups,
                                              SavedIndex& saved, const PolicyRules& policy);

/// An optimizer of the target whose groups list its parameters, and its counterpart.
struct TargetOptimizer {
  std::string name;
  /// Its state dict, with any hints from match/target_attributes.h.
  Dict* dict = nullptr;
  Parameters parameters;
  OptimizerInFile in_file;
};

/// For each of `count` parameters, whether a hint lists its position. The hint may be null.
std::vector<bool> listed_parameters(const Value* hint, std::size_t count);

/// For each of its parameters, whether it is one that a tool left out of the optimizer that it
/// built, since it is not trained.
std::vector<bool> left_out_as_frozen(const TargetOptimizer& optimizer);

/// A tensor of the target outside its optimizers, or a key of one of its modules.
struct ModelTensor {
  std::string_view name;
  /// Null for the key of a module that another language hosts.
  const Value* tensor = nullptr;
  /// What it is loaded from, or null.
  const SavedIndex::Node* saved = nullptr;
};

/// The models of the target and of the checkpoint, which are the evidence for which parameter is
/// which.
struct ModelEvidence {
  /// In the target's order.
  const std::vector<ModelTensor>& tensors;
  SavedIndex& saved;
  const Catalog& catalog;
  const PolicyRules& policy;
};

/// Which parameter of a saved optimizer each parameter of the target's is.
struct ParameterPairs {
  /// For each, its position in the saved optimizer, if that has it.
  Positions positions;
  /// For each, the target's tensor, or null.
  std::vector<const Value*> tensors;
  /// Whether they are paired by position, with nothing to show that the order is the saved one.
  bool is_unchecked = false;
  /// Whether some are told apart only by the order in which Trainer lists the trainable ones.
  bool is_by_trainers_rule = false;
  /// Why they cannot be paired, or empty. With a fault, the other fields mean nothing.
  std::string fault;
};

/// Pairs by name where both sides have names, and follows a module's hook that renames a parameter.
/// Otherwise pairs by position, unless the checkpoint shows that this may be wrong.
ParameterPairs pair_parameters(const TargetOptimizer& optimizer, const ModelEvidence& models);

/// What goes under one key of the target optimizer's "state".
struct StatePair {
  Value key;
  /// Nothing if the saved optimizer does not have the parameter.
  std::optional<std::string> saved_key;
  /// Null if it has no state, as before its first step.
  const Value* saved_state = nullptr;
  /// The keys that this state lacks, though another parameter of its saved group has them.
  std::vector<std::string> lacks;
};

/// What a target optimizer gets from a saved one.
struct StatePairs {
  /// One for each of the target's parameters.
  std::vector<StatePair> of_parameters;
  /// The entries that belong to the optimizer as a whole, such as a count of its steps.
  std::vector<StatePair> own_entries;
  /// The target's groups, with the hyperparameters that their parameters were saved with. There are
  /// more than the target has if its one group had to be split.
  Value groups;
  /// For each of those, the position of the saved group that they come from, if there is one.
  Positions sources;
  /// As in ParameterPairs.
  std::string fault;
};

/// `positions` is what pair_parameters() gave. The result points into `optimizer`.
StatePairs pair_state(const TargetOptimizer& optimizer, const Positions& positions,
                      const PolicyRules& policy);

}  // namespace shardwright
