#include "runtime/names/policy/flat_tree.h"

#include "runtime/names/optimizer/param_groups.h"
#include "shard/components.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

bool is_branch(const Value& value) {
  if (const auto* dict = value.get_if<Dict>()) {
    return !dict->empty() && dict->kind() != Dict::Kind::per_rank;
  }
  if (const auto* list = value.get_if<List>()) return !list->empty();
  if (const auto* tuple = value.get_if<Tuple>()) return !tuple->empty();
  return false;
}

void add_node(TreeNode node, FlatTree& tree) {
  if (!is_branch(*node.value) || node.listing_optimizer() != nullptr) {
    tree.leaves.push_back({std::move(node)});
    return;
  }
  const TreeNode& branch = tree.branches.emplace_back(std::move(node));
  const bool is_dict = branch.value->is<Dict>();
  std::size_t position = 0;
  for_each_child(*branch.value, [&](const Value& key, Value& child) {
    add_node({child_name(branch.name, key), &child, &branch, is_dict ? &key : nullptr, position++},
             tree);
  });
}

}  // namespace

std::string_view TreeNode::own_name() const {
  return parent == nullptr ? name : relative_name(name, parent->name);
}

const TreeNode* TreeNode::listing_optimizer() const {
  if (key == nullptr || !lists_parameters(*key) || !value->is<List>() || contains_tensor(*value))
    return nullptr;
  const TreeNode* groups = parent->parent;
  return groups != nullptr && groups->own_name() == "param_groups" ? groups->parent : nullptr;
}

FlatTree::FlatTree(Value& root) {
  if (is_tensor(root)) add_node({std::string(kBareTensorName), &root}, *this);
  if (is_branch(root)) add_node({"", &root}, *this);
}

}  // namespace shardwright
