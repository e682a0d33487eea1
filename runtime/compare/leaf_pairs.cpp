#include "runtime/compare/leaf_pairs.h"

#include <algorithm>
#include <map>

#include "shard/any_tensor.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

std::multimap<std::string, const Value*> leaves_of(const Value& root) {
  std::multimap<std::string, const Value*> leaves;
  walk(root, [&](const std::string& name, const Value& node) {
    const bool is_leaf = is_tensor(node) || (!node.is<Dict>() && !contains_tensor(node));
    if (is_leaf) leaves.emplace(name, &node);
    return !is_leaf;
  });
  return leaves;
}

}  // namespace

std::vector<LeafPair> pair_leaves(const Value& first, const Value& second) {
  std::vector<LeafPair> pairs;
  auto others = leaves_of(second);
  for (const auto& [name, value] : leaves_of(first)) {
    const auto found = others.lower_bound(name);
    const bool is_found = found != others.end() && found->first == name;
    pairs.push_back({name, value, is_found ? others.extract(found).mapped() : nullptr});
  }
  for (const auto& [name, value] : others) pairs.push_back({name, nullptr, value});
  std::stable_sort(pairs.begin(), pairs.end(),
                   [](const LeafPair& a, const LeafPair& b) { return a.name < b.name; });
  return pairs;
}

std::string describe_leaf(const Value& leaf) {
  constexpr std::size_t kLongest = 200;
  const std::string text = is_tensor(leaf) ? form_of(leaf) : repr(leaf);
  return text.size() > kLongest ? text.substr(0, text.find_last_of(" ,", kLongest) + 1) + "..."
                                : text;
}

}  // namespace shardwright
