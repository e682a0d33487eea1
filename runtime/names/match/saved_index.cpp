#include "runtime/names/match/saved_index.h"

#include "runtime/names/match/wrappers.h"
#include "shard/tree.h"

namespace shardwright {

SavedIndex::SavedIndex(const Value& root) {
  add(std::string(is_tensor(root) ? kBareTensorName : ""), root, 0);
  names_ = NameIndex(nodes_.size());
  for (std::size_t i = nodes_.front().is_leaf ? 0 : 1; i < nodes_.size(); ++i) {
    if (const auto [number, is_new] = names_.add(nodes_[i].name); is_new) {
      named_.push_back(i);
    } else {
      nodes_[named_[number]].is_ambiguous = true;
    }
  }
}

void SavedIndex::add(std::string name, const Value& value, std::size_t parent) {
  const auto* dict = value.get_if<Dict>();
  // The root has no name to be asked for by, so its children stand for it.
  const bool is_leaf =
      is_tensor(value) ||
      (!nodes_.empty() && (dict != nullptr ? dict->empty() : !contains_tensor(value)));
  const std::size_t position = nodes_.size();
  nodes_.push_back({std::move(name), &value, is_leaf});
  nodes_.back().parent = parent;
  if (!is_leaf) {
    for_each_child(value, [&](const Value& key, const Value& child) {
      add(child_name(nodes_[position].name, key), child, position);
    });
  }
  nodes_[position].end = nodes_.size();
}

std::vector<SavedIndex::Node*> SavedIndex::match(std::span<const std::string> wanted,
                                                 bool through_wrappers) {
  std::vector<Node*> found;
  found.reserve(wanted.size());
  bool all_exact = true;
  std::size_t next = 0;
  for (const std::string& name : wanted) {
    const auto exact = names_.find(name, next);
    found.push_back(exact ? &nodes_[named_[*exact]] : nullptr);
    all_exact = all_exact && exact;
    if (exact) next = *exact + 1;
  }
  if (all_exact || !through_wrappers) return found;

  // All names are paired anew, since a name that is there as it stands may still mean another
  // tensor once a wrapper has shifted its neighbours.
  found.clear();
  for (const auto& position :
       match_through_wrappers({wanted.begin(), wanted.end()}, names_.names())) {
    found.push_back(position ? &nodes_[named_[*position]] : nullptr);
  }
  return found;
}

std::vector<SavedIndex::Child> SavedIndex::children(Node& node) {
  std::vector<Child> found;
  if (node.is_leaf) return found;
  Node* next = &node + 1;
  for_each_child(*node.value, [&](const Value& key, const Value&) {
    found.push_back({key, next});
    next = nodes_.data() + next->end;
  });
  return found;
}

void SavedIndex::take(Node& node) {
  for (Node& below : subtree(node)) below.is_taken = true;
}

}  // namespace shardwright
