#pragma once

#include <string_view>

#include <shardwright/value.h>

// from_pretrained() and get_model_state_dict() know a model's tensors by their names without
// wrappers, and only warn of others, or fail. So `hf` and `dcp` get those names.
namespace shardwright {

/// Whether the owner of a format expects names without wrappers.
bool expects_bare_names(std::string_view format);

/// Removes wrappers from the dotted keys of each state dict in a tree, from its `_metadata`, and
/// from the names by which optimizers know those parameters. `module` counts as a wrapper only
/// where it starts all of a state dict's keys. A dict in which two keys would become one stays as
/// it is. Returns whether anything changed.
bool remove_wrappers(Value& root);

/// Whether remove_wrappers() would change anything.
bool has_wrappers(const Value& root);

}  // namespace shardwright
