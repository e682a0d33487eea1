#pragma once

// Attributes by which a binding to another language describes the dicts of a load's target.
namespace shardwright::attribute {

/// The dict belongs to an object, which is also given the saved keys that it has not declared.
inline constexpr const char* kMayGrow = "shardwright.may_grow";

/// The dict belongs to an object, but its tensors are fixed. It is also given the saved plain
/// values that it has not declared.
inline constexpr const char* kGainsValues = "shardwright.gains_values";

/// On an optimizer's dict: a list of its parameters, in its own order.
inline constexpr const char* kParameters = "shardwright.parameters";

/// On an optimizer's dict: the name of the model in the target to which its parameters' names are
/// relative. Empty if they are full names.
inline constexpr const char* kModel = "shardwright.model";

/// On an optimizer's dict: a list of the keys without which it cannot use a parameter's state.
inline constexpr const char* kRequiredState = "shardwright.required_state";

/// On the dict of an optimizer whose model is not in the target: a list with an item for each model
/// that has its parameters. An item is a pair of lists: the names that the model gives them, in the
/// optimizer's order, and the same names in the model's order.
inline constexpr const char* kParameterNames = "shardwright.parameter_names";

/// On an optimizer's dict: a list of the positions of its parameters that are not trained.
inline constexpr const char* kFrozen = "shardwright.frozen";

/// On an optimizer's dict: it has one group, and would accept its parameters in several.
inline constexpr const char* kMaySplitGroup = "shardwright.may_split_group";

/// On the state of an object that holds optimizers, as a scheduler does: a list of their names in
/// the target. None stands for an optimizer that the target has only as a state dict, or not at
/// all.
inline constexpr const char* kScheduledOptimizers = "shardwright.optimizers";

}  // namespace shardwright::attribute
