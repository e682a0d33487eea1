#include "runtime/names/policy/saved_optimizers.h"

#include <utility>

#include "shard/any_tensor.h"
#include "shard/tree.h"

namespace shardwright {

SortedLeaves::SortedLeaves(FlatTree& tree) {
  std::unordered_map<const TreeNode*, std::size_t> numbers;
  for (const TreeNode& branch : tree.branches) {
    const auto* dict = branch.value->get_if<Dict>();
    if (dict == nullptr || !is_optimizer(*dict)) continue;
    if (auto parameters = parameters_of(dict->at("param_groups"))) {
      numbers[&branch] = optimizers.size();
      optimizers.push_back({&branch, std::move(*parameters)});
      optimizers.back().lists.resize(dict->at("param_groups").as<List>().size());
    }
  }
  if (numbers.empty()) return;
  for (Leaf& leaf : tree.leaves) {
    const TreeNode* item = nullptr;
    const TreeNode* part = &leaf;
    while (part->parent != nullptr && !numbers.contains(part->parent))
      item = std::exchange(part, part->parent);
    if (part->parent == nullptr) {
      if (!is_tensor(*leaf.value)) continue;
      tensors.push_back(&leaf);
      tensor_names.push_back(leaf.name);
    } else if (SavedOptimizer& optimizer = optimizers[numbers[part->parent]];
               item != nullptr && part->own_name() == "state") {
      optimizer.state[std::string(item->own_name())].push_back(&leaf);
    } else if (leaf.listing_optimizer() == optimizer.node) {
      optimizer.lists[item->position].push_back(&leaf);
    }
  }
}

void spoil_tensor(Value& tensor, const std::string& defect) {
  tensor = StoredTensor(make_defective_entry(dtype_of(tensor), shape_of(tensor), defect));
}

void SavedOptimizer::spoil(const std::string& defect) const {
  for (const auto& item : state) {
    for (const Leaf* leaf : item.second) {
      if (is_tensor(*leaf->value)) spoil_tensor(*leaf->value, defect);
    }
  }
}

}  // namespace shardwright
