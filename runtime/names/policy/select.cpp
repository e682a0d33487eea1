
#include "runtime/names/match/usual_names.h"
#include "runtime/names/policy/policy_rules.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

[[noreturn]] void refuse(FlatTree& tree, const std::string& subtree, const std::string& label) {
  // Shows the deepest place on the way that does exist.
  std::string_view parent = parent_name(subtree);
  Leaves there;
  for (;; parent = parent_name(parent)) {
    for (Leaf& leaf : tree.leaves) {
      if (is_below(leaf.name, parent)) there.push_back(&leaf);
    }
    if (!there.empty() || parent.empty()) break;
  }
  fail<PolicyError>("{}: the checkpoint has no {}. {} holds:{}", label, quote(subtree),
                    parent.empty() ? "It" : quote(parent), list_names(there, ""));
}

// The node of that name, if nothing outside it has a name at or below that.
Value* sole_node(Value& root, const std::string& subtree) {
  Value* found = nullptr;
  int claimants = 0;
  walk(root, [&](const std::string& name, Value& node) {
    if (!is_under(name, subtree)) return is_under(subtree, name);
    ++claimants;
    if (name == subtree) found = &node;
    return false;
  });
  return claimants == 1 ? found : nullptr;
}

}  // namespace

void select_subtree(Catalog& catalog, const std::string& subtree, const std::string& label) {
  give_usual_names(catalog, {std::string(components_of(subtree)[0])});
  // A nested subtree simply becomes the root. Flat keys with that prefix are renamed one by one.
  if (Value* node = sole_node(catalog.root, subtree)) {
    catalog.root = Value(std::move(*node));
    for (const Leaf& leaf : FlatTree(catalog.root).leaves) {
      catalog.origins[leaf.name] = {
          leaf.parent == nullptr ? subtree : join_name(subtree, leaf.name), label};
    }
    return;
  }
  FlatTree tree(catalog.root);
  bool found = false;
  for (Leaf& leaf : tree.leaves) {
    if (leaf.name == subtree || leaf.name == subtree + '.') {
      fail<PolicyError>("{}: {} is the name of a value and of something else too", label,
                        quote(subtree));
    }
    leaf.dropped = !is_below(leaf.name, subtree);
    if (leaf.dropped) continue;
    found = true;
    leaf.new_name = relative_name(leaf.name, subtree);
    leaf.rule = &label;
  }
  if (!found) refuse(tree, subtree, label);
  rebuild(tree, catalog);
}

}  // namespace shardwright
