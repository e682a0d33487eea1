#include "runtime/names/rewrite/flat_tree.h"

#include "runtime/names/optimizer/optimizer.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

bool is_branch(const Value& value) {
  if (const auto* dict = value.get_if<Dict>())
    return !dict->empty() && dict->kind() != Dict::Kind::per_rank;
  const auto* items = sequence_in(value);
  return items != nullptr && !items->empty();
}

// The optimizer whose "param_groups.N.params" or "param_names" this node is, or null.
const TreeNode* optimizer_listed_by(const TreeNode& node) {
  if (node.key == nullptr || !lists_parameters(*node.key) || !node.value->is<List>() ||
      contains_tensor(*node.value))
    return nullptr;
  const TreeNode* groups = node.parent->parent;
  return groups != nullptr && is_groups_key(groups->own_name()) ? groups->parent : nullptr;
}

void add_node(TreeNode node, FlatTree& tree) {
  const TreeNode* optimizer = optimizer_listed_by(node);
  if (!is_branch(*node.value) || optimizer != nullptr)
    return tree.leaves.push_back({std::move(node), optimizer});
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

FlatTree::FlatTree(Value& root) {
  if (is_tensor(root)) add_node({std::string(kBareTensorName), &root}, *this);
  if (is_branch(root)) add_node({"", &root}, *this);
}

}  // namespace shardwright
