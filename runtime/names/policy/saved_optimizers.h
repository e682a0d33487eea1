#pragma once

#include <map>

#include "runtime/names/optimizer/param_groups.h"
#include "runtime/names/policy/flat_tree.h"

namespace shardwright {

using Leaves = std::vector<Leaf*>;

/// An optimizer in a tree, whose groups list its parameters.
struct SavedOptimizer {
  /// Gives its state a defect, so that it is refused only by those who want it.
  void spoil(const std::string& defect) const;

  const TreeNode* node = nullptr;
  std::vector<GroupedParameter> parameters;
  /// By the name of a parameter's key.
  std::map<std::string, Leaves, std::less<>> state;
  /// For each group, its "params" and any "param_names".
  std::vector<Leaves> lists;
};

struct SortedLeaves {
  explicit SortedLeaves(FlatTree& tree);

  std::vector<SavedOptimizer> optimizers;
  /// The tensors outside them. Listed only if there is an optimizer.
  Leaves tensors;
  std::vector<std::string_view> tensor_names;
};

/// Gives a tensor a defect.
void spoil_tensor(Value& tensor, const std::string& defect);

}  // namespace shardwright
