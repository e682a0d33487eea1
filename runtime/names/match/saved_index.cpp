#include "runtime/names/match/saved_index.h"

#include <memory_resource>
#include <unordered_map>

#include "runtime/names/match/wrappers.h"
#include "shard/tree.h"

namespace shardwright {

SavedIndex::SavedIndex(const Value& root) {
  add(std::string(is_tensor(root) ? kBareTensorName : ""), root, 0);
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
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_map<std::string_view, Node*> by_name(nodes_.size(), &arena);
  std::vector<Node*> distinct;
  for (Node& node : nodes().subspan(nodes_.front().is_leaf ? 0 : 1)) {
    const auto known = by_name.emplace(node.name, &node);
    if (known.second) {
      distinct.push_back(&node);
    } else {
      known.first->second->is_ambiguous = true;
    }
  }
  std::vector<Node*> found;
  bool all_exact = true;
  for (const std::string& name : wanted) {
    const auto exact = by_name.find(name);
    found.push_back(exact == by_name.end() ? nullptr : exact->second);
    all_exact = all_exact && found.back() != nullptr;
  }
  if (all_exact || !through_wrappers) return found;

  // All names are paired anew, since a name that is there as it stands may still mean another
  // tensor once a wrapper has shifted its neighbours.
  std::vector<std::string_view> names;
  for (const Node* node : distinct) names.push_back(node->name);
  found.clear();
  for (const auto& position : match_through_wrappers({wanted.begin(), wanted.end()}, names)) {
    found.push_back(position ? distinct[*position] : nullptr);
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
