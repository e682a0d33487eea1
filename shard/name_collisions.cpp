#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "shard/tree.h"

namespace shardwright {
namespace {

bool has_named_children(const Value& node) {
  const auto* dict = node.get_if<Dict>();
  return dict != nullptr ? !dict->empty() : !is_tensor(node) && contains_tensor(node);
}

// Rules out a collision from the keys alone, which is enough for nearly every dict.
bool may_collide(const Dict& dict) {
  const auto is_text = [](const DictItem& item) { return item.key.is<std::string>(); };
  if (std::ranges::all_of(dict, [](const DictItem& item) { return item.key.is<std::int64_t>(); }))
    return false;
  if (!std::ranges::all_of(dict, is_text)) return true;
  const auto is_dotted = [](const DictItem& item) {
    return item.key.as<std::string>().find('.') != std::string::npos;
  };
  if (std::ranges::none_of(dict, is_dotted)) return false;
  std::unordered_set<std::string_view> branches;
  for (const DictItem& item : dict) {
    if (has_named_children(item.value)) branches.insert(item.key.as<std::string>());
  }
  return !branches.empty() && std::ranges::any_of(dict, [&](const DictItem& item) {
    const std::string_view key = item.key.as<std::string>();
    for (std::size_t dot = key.find('.'); dot != key.npos; dot = key.find('.', dot + 1)) {
      if (branches.contains(key.substr(0, dot))) return true;
    }
    return false;
  });
}

class CollisionFinder {
 public:
  // `origin` is the key through which `node` was reached.
  void add(const std::string& name, const Value& node, const Value* origin) {
    const bool is_leaf = !has_named_children(node);
    const auto [known, is_new] = seen_.try_emplace(name, Seen{origin, is_leaf});
    if (!is_new && known->second.origin != origin && (is_leaf || known->second.is_leaf))
      collision = name;
    if (is_leaf || collision) return;
    for_each_child(node, [&](const Value& key, const Value& child) {
      add(child_name(name, key), child, origin);
    });
  }

  std::optional<std::string> collision;

 private:
  struct Seen {
    const Value* origin;
    bool is_leaf;
  };
  std::unordered_map<std::string, Seen> seen_;
};

}  // namespace

std::optional<std::string> find_name_collision(const Dict& dict) {
  if (dict.size() < 2 || !may_collide(dict)) return std::nullopt;
  CollisionFinder finder;
  for (const DictItem& item : dict) finder.add(key_name(item.key), item.value, &item.key);
  return finder.collision;
}

}  // namespace shardwright
