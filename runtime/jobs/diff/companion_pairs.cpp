#include "runtime/jobs/diff/companion_pairs.h"

#include <map>

namespace shardwright {

std::vector<TreePair> pair_companions(Job& job, const std::vector<Companion>& first,
                                      const std::vector<Companion>& second,
                                      std::vector<Difference>& differences) {
  std::map<std::string, std::pair<const Companion*, const Companion*>> by_name;
  for (const Companion& companion : first) by_name[companion.name].first = &companion;
  for (const Companion& companion : second) by_name[companion.name].second = &companion;
  const auto tree_of = [&](const Companion& companion) {
    Value root = open_companion_together(job, companion).root;
    // Which version of the library wrote a configuration says nothing about the model.
    if (companion.kind == Companion::Kind::json && root.is<Dict>())
      root.as<Dict>().erase("transformers_version");
    return root;
  };

  std::vector<TreePair> pairs;
  for (const auto& [name, sides] : by_name) {
    const auto [a, b] = sides;
    if (a != nullptr && b != nullptr) {
      TreePair& pair = pairs.emplace_back();
      pair.prefix = name + ":";
      pair.first = tree_of(*a);
      pair.second = tree_of(*b);
    } else if (!(a != nullptr ? a : b)->is_optional) {
      Difference& difference = differences.emplace_back();
      difference.name = name;
      difference.kind =
          a != nullptr ? Difference::Kind::only_in_first : Difference::Kind::only_in_second;
      (a != nullptr ? difference.first : difference.second) = "a file beside the checkpoint";
    }
  }
  return pairs;
}

}  // namespace shardwright
