#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardwright/value.h>

// Recognising optimizers in a state tree. No format marks them, so this goes by PyTorch's form:
//
//   {"state": {key: {"exp_avg": ...}}, "param_groups": [{"lr": ..., "params": [key, ...]}]}
//
// A key is a parameter's name, or else its position, for which "param_names" may give a name.
//
// Code that needs to know whether something belongs to an optimizer asks here, and has no test of
// its own. The answer is not kept in the catalog, since any rule may make or unmake an optimizer by
// renaming its parts, and since a load's target and a save's state are no catalogs. This folder
// uses only match/.
namespace shardwright {

// By structure.

/// Whether a dict has "state" and "param_groups".
bool is_optimizer(const Dict& dict);
/// The dict in `value` if that is an optimizer, or else null.
const Dict* as_optimizer(const Value& value);
/// Whether an optimizer keeps its groups under this key.
bool is_groups_key(std::string_view key);
/// Whether this key of a group lists its parameters, and so is no hyperparameter.
bool lists_parameters(const Value& key);

// By name, for trees that a format has flattened, and for parts of an optimizer on their own.

/// Whether a name ends in that of a moment, such as "exp_avg": state with its parameter's shape.
bool is_moment(std::string_view name);
/// Whether a name is that of a group's setting, such as "optimizer.param_groups.0.lr".
bool is_hyperparameter(std::string_view name);
/// Whether a tensor's name suggests optimizer state: it is a moment's, or lies below a key such as
/// "optim" or "gen_optimizer".
bool is_optimizer_name(const std::string& name);

// The parameters of an optimizer.

struct GroupedParameter {
  /// What the group's "params" lists, and the state is keyed by.
  Value key;
  /// Empty if only its position is known.
  std::string name;
  std::size_t group = 0;
};
using Parameters = std::vector<GroupedParameter>;

/// The parameters that "param_groups" lists, in the optimizer's own order. Nothing unless every
/// group lists its parameters, and none is listed twice.
std::optional<Parameters> parameters_of(const Value& groups);
bool all_have_names(const Parameters& parameters);
/// The "params" of a group that is known to have them.
const List& keys_of_group(const Value& group);
List& keys_of_group(Value& group);
/// A group without its lists of parameters.
Dict hyperparameters_of(const Dict& group);

/// Whether this is a list of groups that hold no tensor, and whose keys are names. Only such groups
/// can be merged.
bool are_named_groups(const Value& groups);
/// Adds another pipeline stage's named groups. Each joins a group that has the same
/// hyperparameters, or else is appended. Returns the name of a parameter that both stages list with
/// different hyperparameters, if there is one.
std::optional<std::string> merge_groups(List& groups, const List& more);

// The model that an optimizer belongs to.

/// A subtree that has tensors under an optimizer's parameter names.
struct OwningModel {
  std::string prefix;
  /// For each parameter, its position among the tensors, if the subtree has it.
  std::vector<std::optional<std::size_t>> tensors;
};

/// The subtrees that have the most of `parameters`, with or without their wrappers. There may be
/// several, such as a model and its moving average. If just one of those is called "model" or the
/// like, it alone is returned.
std::vector<OwningModel> find_owners(const Parameters& parameters,
                                     std::span<const std::string_view> tensor_names);

}  // namespace shardwright
