#include "runtime/jobs/open/apply_policy.h"

#include <algorithm>

#include <shardwright/error.h>

#include "runtime/engine/differing_slots.h"
#include "runtime/names/policy/policy_rules.h"
#include "shard/binary.h"

namespace shardwright {

void apply_and_check(const Policy& policy, Catalog& catalog, Job& job) {
  std::vector<SlotPair> pairs;
  std::vector<const Equality*> claims;
  const auto apply = [&] {
    catalog = policy.rules().apply(std::move(catalog));
    std::string outline;
    for (const Equality& claim : catalog.equalities) {
      const auto& [first, second, complaint] = claim;
      if (first->dtype != second->dtype || first->shape != second->shape)
        throw MismatchError(complaint);
      // What cannot be read is refused by whoever wants it.
      if (first == second || !first->defect().empty()) continue;
      pairs.push_back({first, second, Box::whole(first->shape)});
      claims.push_back(&claim);
      outline += complaint;
    }
    return outline.empty() ? outline : digest_of(outline);
  };
  // Ranks with the same claims share the work. Otherwise each compares its own.
  const bool are_alike = job.group().agree("applying the policy", apply);
  if (are_alike && pairs.empty()) return;
  const std::vector<bool> differs =
      (are_alike ? find_differing_together : find_differing)(job, pairs);
  job.group().together("comparing replicas", [&] {
    for (std::size_t i = 0; i < claims.size(); ++i) {
      if (differs[i]) throw MismatchError(claims[i]->complaint);
    }
  });
}

}  // namespace shardwright
