#include "runtime/jobs/open/apply_policy.h"

#include <algorithm>
#include <map>
#include <utility>

#include <shardwright/error.h>

#include "runtime/engine/differing_slots.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/names/optimizer/optimizer.h"
#include "runtime/names/policy/policy_rules.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// The optimizers are out of the tree while the rules run, so that those neither move nor spoil
// them.
void apply_beside_optimizers(const Policy& policy, Catalog& catalog) {
  std::multimap<std::string, Value> optimizers;
  walk(catalog.root, [&](const std::string& name, Value& node) {
    if (name.empty() || as_optimizer(node) == nullptr) return true;
    optimizers.emplace(name, std::exchange(node, Value()));
    return false;
  });
  catalog = policy.rules().apply(std::move(catalog));
  if (optimizers.empty()) return;
  walk(catalog.root, [&](const std::string& name, Value& node) {
    const auto first = optimizers.lower_bound(name);
    if (!node.is<None>() || first == optimizers.end() || first->first != name) return true;
    node = std::move(optimizers.extract(first).mapped());
    return false;
  });
  if (!optimizers.empty())
    fail<PolicyError>("a model's own rules would move {}", quote(optimizers.begin()->first));
}

// Collective. Calls `change`, and then compares what the catalog takes to be equal.
void change_and_check(const std::function<void()>& change, Catalog& catalog, Job& job) {
  std::vector<SlotPair> pairs;
  std::vector<const Equality*> claims;
  const auto apply = [&] {
    change();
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

}  // namespace

void apply_and_check(const Policy& policy, Catalog& catalog, Job& job) {
  change_and_check([&] { catalog = policy.rules().apply(std::move(catalog)); }, catalog, job);
}

Policy apply_for_target(const Policy& policy, const Target& target, Catalog& catalog, Job& job) {
  Policy both = policy;
  const auto apply_both = [&] {
    catalog = policy.rules().apply(std::move(catalog));
    fit_usual_names(catalog, target);
    const std::optional<ImpliedPolicy> implied =
        target.allocator->implied_policy(target, catalog, policy);
    if (!implied) return;
    both = policy.followed_by(implied->policy);
    // What the user has declared to be no scale must not be found again.
    auto scaled_weights = catalog.scaled_weights;
    if (implied->moves_optimizers) {
      catalog = implied->policy.rules().apply(std::move(catalog));
    } else {
      apply_beside_optimizers(implied->policy, catalog);
    }
    catalog.scaled_weights = std::move(scaled_weights);
  };
  change_and_check(apply_both, catalog, job);
  return both;
}

}  // namespace shardwright
