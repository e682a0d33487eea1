#include "runtime/names/rewrite/optimizer_state.h"

#include <utility>

#include "shard/any_tensor.h"
#include "shard/tree.h"

namespace shardwright {

TreeOptimizers::TreeOptimizers(FlatTree& tree) {
  std::unordered_map<const TreeNode*, std::size_t> numbers;
  for (const TreeNode& branch : tree.branches) {
    const Dict* dict = as_optimizer(*branch.value);
    if (dict == nullptr) continue;
    if (auto parameters = parameters_of(dict->at("param_groups"))) {
      numbers[&branch] = optimizers.size();
      optimizers.push_back({&branch, std::move(*parameters)});
      optimizers.back().lists.resize(dict->at("param_groups").as<List>().size());
    }
  }
  if (numbers.empty()) return;
  for (Leaf& leaf : tree.leaves) {
    // Climbs to the nearest optimizer. `part` is then its child on the way, such as "state", and
    // `item` that child's child: one parameter's state, or one group.
    const TreeNode* item = nullptr;
    const TreeNode* part = &leaf;
    while (part->parent != nullptr && !numbers.contains(part->parent))
      item = std::exchange(part, part->parent);
    if (part->parent == nullptr) {
      if (!is_tensor(*leaf.value)) continue;
      tensors.push_back(&leaf);
      tensor_names.push_back(leaf.name);
    } else if (OptimizerLeaves& optimizer = optimizers[numbers[part->parent]];
               item != nullptr && part->own_name() == "state") {
      optimizer.state[std::string(item->own_name())].push_back(&leaf);
    } else if (leaf.listing_optimizer == optimizer.node) {
      optimizer.lists[item->position].push_back(&leaf);
    }
  }
}

void make_unreadable(Value& tensor, const std::string& defect) {
  tensor = StoredTensor(make_defective_entry(dtype_of(tensor), shape_of(tensor), defect));
}

void OptimizerLeaves::make_unreadable(const std::string& defect) const {
  for (const auto& item : state) {
    for (const Leaf* leaf : item.second) {
      if (is_tensor(*leaf->value)) shardwright::make_unreadable(*leaf->value, defect);
    }
  }
}

}  // namespace shardwright
