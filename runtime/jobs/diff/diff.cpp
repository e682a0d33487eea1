#include "runtime/jobs/diff/diff.h"

#include <algorithm>

#include "formats/registry/steps/open_step.h"
#include "runtime/jobs/diff/companion_pairs.h"
#include "runtime/jobs/diff/leaf_pairs.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/jobs/save/background_save.h"
#include "runtime/names/policy/policy_rules.h"
#include "runtime/state/union/live_state.h"
#include "shard/any_tensor.h"

namespace shardwright {
namespace {

// Collective. The checkpoints, and the other state that their folders hold.
std::vector<TreePair> open_both(Job& job, const std::string& first, const std::string& second,
                                const Policy& policy, std::vector<Difference>& differences) {
  // A selection asks about one part of the checkpoint, and about nothing beside it.
  const bool selects = job.group().any("comparing names", !policy.rules().select_label().empty());
  OpenedFolder a = open_folder_together(job, first, second, scope_for(policy.rules()));
  OpenedFolder b =
      open_folder_together(job, second, first, selects ? StepScope::top : StepScope::whole);
  if (is_just_a_model(b.catalog.root) && !selects) lift_weights(a.catalog);
  if (is_just_a_model(a.catalog.root) && !selects) lift_weights(b.catalog);
  if (policy.rules().select() == "model") keep_only_weights(b.catalog);
  apply_and_check(policy, a.catalog, job);
  apply_and_check({}, b.catalog, job);
  std::vector<TreePair> trees;
  if (!selects) trees = pair_companions(job, a.companions, b.companions, differences);
  trees.push_back({"", std::move(a.catalog.root), std::move(b.catalog.root)});
  return trees;
}

// Collective. Of a state's two namings, the one of which `saved` lacks less.
const Dict& better_naming(Communicator& group, const DiffSide& side, const Value& saved) {
  const Dict& bare = side.without_wrappers ? *side.without_wrappers : *side.state;
  const auto count_lacking = [&](const Value& state) {
    return std::ranges::count_if(pair_leaves(state, saved), [](const LeafPair& pair) {
      const auto& [name, own, other] = pair;
      return own != nullptr && (other == nullptr || (!is_tensor(*own) && *own != *other));
    });
  };
  const std::int64_t gain = group.reduce(
      "comparing names",
      [&] { return side.without_wrappers ? count_lacking(*side.state) - count_lacking(bare) : 0; },
      [](std::int64_t& sum, std::int64_t later) { sum += later; });
  return gain > 0 ? bare : *side.state;
}

// Collective. For sides of which one or both are live. Their entries point into `live`.
TreePair unite_sides(Job& job, const DiffSide& first, const DiffSide& second, const Policy& policy,
                     std::optional<LiveState>& live) {
  if (first.state && second.state) {
    live.emplace(job, [&] { return Dict{{"first", *first.state}, {"second", *second.state}}; });
    const Dict& both = live->root().as<Dict>();
    return {"", both.at("first"), both.at("second")};
  }
  const bool is_model = is_just_a_model(first.state ? *first.state : *second.state);
  Catalog saved =
      open_together(job, (first.state ? second : first).path, scope_for(policy.rules(), is_model));
  apply_and_check(policy, saved, job);
  const Dict& state = better_naming(job.group(), first.state ? first : second, saved.root);
  live.emplace(job, [&] { return state; });
  TreePair trees{"", live->root(), std::move(saved.root)};
  if (!first.state) std::swap(trees.first, trees.second);
  return trees;
}

}  // namespace

DiffReport diff_sides(const DiffSide& first, const DiffSide& second, const DiffOptions& options,
                      Stores stores) {
  for (const DiffSide* side : {&first, &second}) {
    if (!side->state) BackgroundSave::finish_saves_to(options.group, side->path);
  }
  const Stopwatch stopwatch;
  Job job(
      options.group.communicator(), stores,
      {options.memory, options.threads, options.verify, options.read, {first.path, second.path}});
  DiffReport report;
  std::optional<LiveState> live;
  std::vector<TreePair> trees;
  if (first.state || second.state) {
    trees.push_back(unite_sides(job, first, second, options.policy, live));
    for (const std::string& name : live->compare_replicas().names())
      report.differences.push_back({name, Difference::Kind::replicas});
  } else {
    trees = open_both(job, first.path, second.path, options.policy, report.differences);
  }
  // Against a live state, ranks may each have their own copy of the checkpoint.
  diff_trees(job, trees, live ? "" : first.path + '\0' + second.path, options, report);
  job.join_costs();
  report.bytes_read += job.total_cost().bytes_read;
  std::ranges::stable_sort(report.differences, {}, &Difference::name);
  report.seconds = stopwatch.seconds();
  return report;
}

DiffReport diff(const std::string& first, const std::string& second, const DiffOptions& options) {
  return diff_sides({first}, {second}, options);
}

DiffReport diff(const Dict& first, const Dict& second, const DiffOptions& options) {
  return diff_sides({.state = first}, {.state = second}, options);
}

DiffReport diff(const Dict& state, const std::string& path, const DiffOptions& options) {
  return diff_sides({.state = state}, {path}, options);
}

}  // namespace shardwright
