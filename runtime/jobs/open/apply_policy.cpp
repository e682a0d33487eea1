#include "runtime/jobs/open/apply_policy.h"

#include <algorithm>
#include <map>
#include <utility>

#include <shardwright/error.h>

#include "runtime/engine/differing_slots.h"
#include "runtime/jobs/open/policy_files.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/names/adapter/merge.h"
#include "runtime/names/optimizer/optimizer.h"
#include "runtime/names/policy/policy_rules.h"
#include "runtime/state/target/quantized_places.h"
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

// Applies a policy, and merges the adapter where its names fit: before the rules change the
// weights, or else after them. In between is never right, since a rule may give a weight the
// adapter's name, and a later one its layout.
class PolicyRun {
 public:
  PolicyRun(const Policy& policy, Catalog& catalog, const Additions& additions)
      : policy_(policy),
        catalog_(catalog),
        assets_(additions.assets),
        target_(additions.target),
        adapter_(additions.adapter ? &*additions.adapter : nullptr) {}

  void apply_rules() {
    catalog_ = policy_.rules().apply(std::move(catalog_), assets_, [this](Catalog& early) {
      if (adapter_ == nullptr || !has_weights_for(*adapter_, early)) return;
      try {
        merge_into(early);
      } catch (const MismatchError&) {
        obstacle_ = std::current_exception();
      }
    });
    // The rules may remove the obstacle, but must have left the weights' elements in their places.
    if (obstacle_ &&
        (!has_weights_for(*adapter_, catalog_) || has_rearranged_weights_of(*adapter_, catalog_)))
      std::rethrow_exception(obstacle_);
  }

  void dequantize() {
    if (target_ != nullptr) dequantize_for(*target_, catalog_, policy_.rules(), read_model_config);
  }

  // An adapter has the model's names and layouts, unless an older library's model had the file's.
  void apply_implied(const ImpliedPolicy& implied) {
    if (adapter_ != nullptr) {
      Catalog converted = catalog_;
      apply_to(implied, converted);
      if (has_weights_for(*adapter_, converted) || !has_weights_for(*adapter_, catalog_)) {
        catalog_ = std::move(converted);
        return;
      }
      merge();
    }
    apply_to(implied, catalog_);
  }

  void merge() {
    if (adapter_ != nullptr) merge_into(catalog_);
  }

 private:
  static void apply_to(const ImpliedPolicy& implied, Catalog& catalog) {
    // What the user has declared to be no scale must not be found again.
    auto scaled_weights = catalog.scaled_weights;
    if (implied.moves_optimizers) {
      catalog = implied.policy.rules().apply(std::move(catalog));
    } else {
      apply_beside_optimizers(implied.policy, catalog);
    }
    catalog.scaled_weights = std::move(scaled_weights);
  }

  void merge_into(Catalog& catalog) {
    merge_adapter(*adapter_, catalog, read_model_config, target_ != nullptr);
    adapter_ = nullptr;
  }

  const Policy& policy_;
  Catalog& catalog_;
  const std::string& assets_;
  const Target* target_;
  // Null once it has been merged.
  const Adapter* adapter_;
  // Why it could not be merged before the rules, though its names fitted.
  std::exception_ptr obstacle_;
};

}  // namespace

void apply_unchecked(const Policy& policy, Catalog& catalog, const Additions& additions) {
  PolicyRun run(policy, catalog, additions);
  run.apply_rules();
  run.dequantize();
  run.merge();
}

void apply_and_check(const Policy& policy, Catalog& catalog, Job& job, const Additions& additions) {
  change_and_check([&] { apply_unchecked(policy, catalog, additions); }, catalog, job);
}

Policy apply_for_target(const Policy& policy, Catalog& catalog, Job& job,
                        const Additions& additions) {
  const Target& target = *additions.target;
  Policy both = policy;
  const auto apply_both = [&] {
    PolicyRun run(policy, catalog, additions);
    run.apply_rules();
    fit_usual_names(catalog, target);
    run.dequantize();
    if (const auto implied = target.allocator->implied_policy(target, catalog, policy)) {
      both = policy.followed_by(implied->policy);
      run.apply_implied(*implied);
    }
    run.merge();
  };
  change_and_check(apply_both, catalog, job);
  return both;
}

}  // namespace shardwright
