#include "runtime/jobs/diff/leaf_pairs.h"

#include <algorithm>
#include <map>

#include "shard/any_tensor.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

std::multimap<std::string, const Value*> leaves_of(const Value& root) {
  std::multimap<std::string, const Value*> leaves;
  walk(root, [&](const std::string& name, const Value& node) {
    const bool is_leaf = node.is<Dict>() ? node.as<Dict>().empty() && &node != &root
                                         : is_tensor(node) || !contains_tensor(node);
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

std::string describe_leaf(const Value& leaf, const Value* other) {
  constexpr std::size_t kLongest = 200;
  constexpr std::size_t kLead = 40;
  std::string text = is_tensor(leaf) ? form_of(leaf) : repr(leaf);
  if (text.size() <= kLongest) return text;
  const std::string rival = other != nullptr ? repr(*other) : "";
  const std::size_t alike = std::ranges::mismatch(text, rival).in1 - text.begin();
  const auto character_at = [&](std::size_t at) {
    while (at < text.size() && (text[at] & 0xc0) == 0x80) ++at;
    return std::min(at, text.size());
  };
  const std::size_t begin = character_at(alike > kLongest - kLead ? alike - kLead : 0);
  const std::size_t end = character_at(begin + kLongest);
  return (begin > 0 ? "..." : "") + text.substr(begin, end - begin) +
         (end < text.size() ? "..." : "");
}

}  // namespace shardwright
