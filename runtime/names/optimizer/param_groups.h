#pragma once

#include <optional>
#include <string>
#include <vector>

#include <shardwright/value.h>

// An optimizer's state dict, in PyTorch's form:
//   {"state": {key: {"exp_avg": ...}}, "param_groups": [{"lr": ..., "params": [key, ...]}]}
// A key is a parameter's name, or else a number, for which "param_names" may have a name.
namespace shardwright {

bool is_optimizer(const Dict& dict);

/// Whether a name ends as that of a common optimizer's state with its parameter's shape does.
bool is_moment(std::string_view name);

struct GroupedParameter {
  Value key;
  /// Empty if only its position is known.
  std::string name;
  std::size_t group = 0;
};

/// In the optimizer's own order. Nothing unless every group lists its parameters, each just once.
std::optional<std::vector<GroupedParameter>> parameters_of(const Value& groups);
bool all_have_names(const std::vector<GroupedParameter>& parameters);

/// Whether a key of a group lists its parameters, and so is no hyperparameter.
bool lists_parameters(const Value& key);
Dict hyperparameters_of(const Dict& group);

/// Whether these are groups that hold no tensor, and whose keys are names.
bool are_named_groups(const Value& groups);
/// Adds another pipeline stage's named groups. Returns the name of a parameter whose
/// hyperparameters differ between the two, if there is one.
std::optional<std::string> merge_groups(List& groups, const List& more);

}  // namespace shardwright
