#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/names/optimizer/param_groups.h"

namespace shardwright {

/// A subtree that has tensors under an optimizer's parameter names.
struct OwningModel {
  std::string prefix;
  /// For each parameter, its position among the tensors.
  std::vector<std::optional<std::size_t>> tensors;
};

/// The subtrees that have the most of `parameters`, with or without their wrappers. A model and its
/// moving average both do; where one of them has a model's usual name, it is the only one.
std::vector<OwningModel> find_owners(const std::vector<GroupedParameter>& parameters,
                                     std::span<const std::string_view> tensor_names);

}  // namespace shardwright
