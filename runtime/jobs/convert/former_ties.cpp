#include "runtime/jobs/convert/former_ties.h"

#include <unordered_map>

#include "runtime/engine/differing_slots.h"
#include "shard/any_tensor.h"
#include "shard/tree.h"

namespace shardwright {

void renew_ties(Job& job, Catalog& catalog) {
  std::vector<SlotPair> pairs;
  for (const auto& [copy, first] : catalog.former_ties) {
    if (copy->dtype != first->dtype || copy->shape != first->shape || !copy->defect().empty() ||
        !first->defect().empty())
      continue;
    pairs.push_back({first, copy, Box::whole(copy->shape)});
  }
  catalog.former_ties.clear();
  const std::vector<bool> differs = find_differing_together(job, pairs);
  std::unordered_map<EntryPtr, EntryPtr> firsts;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    if (!differs[i]) firsts.emplace(pairs[i].second, pairs[i].first);
  }
  if (firsts.empty()) return;
  walk(catalog.root, [&](const std::string&, Value& node) {
    if (!is_tensor(node)) return true;
    if (const auto first = firsts.find(entry_of(node)); first != firsts.end())
      node = StoredTensor(first->second);
    return false;
  });
}

}  // namespace shardwright
