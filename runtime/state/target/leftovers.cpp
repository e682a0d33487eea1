#include "runtime/state/target/leftovers.h"

#include <algorithm>

#include "runtime/names/match/target_attributes.h"
#include "runtime/names/match/wrappers.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

bool is_stateful(const Value& value) {
  return value.is<std::shared_ptr<Stateful>>() || value.is<PerRank>();
}

bool has_live_parts(const Value& value) {
  return any_node(value, [](const Value& node) {
    return is_tensor(node) || is_stateful(node) ||
           (node.is<Dict>() && node.as<Dict>().attributes().contains(attribute::kParameters));
  });
}

void LeftoverSorter::claim_keys_of(const Dict& state) {
  bool has_tensor = false;
  bool has_subtree = false;
  for (const DictItem& item : state) {
    has_tensor = has_tensor || is_tensor(item.value);
    has_subtree = has_subtree || (!is_tensor(item.value) && has_live_parts(item.value));
  }
  if (has_tensor && !has_subtree) return claim_all();
  for (const DictItem& item : state) {
    // A key such as "module" is a wrapper, and so claims everything, unless the checkpoint has a
    // subtree of that name too.
    const std::string key = key_name(item.key);
    const auto is_under_key = [&](const SavedIndex::Node& node) {
      return is_under(node.name, key);
    };
    const std::string bare = bare_path(key);
    subtrees_.push_back(bare.empty() && std::ranges::any_of(saved_.nodes(), is_under_key) ? key
                                                                                          : bare);
  }
}

void LeftoverSorter::note_optimizer(const std::string& name) {
  optimizer_states_.push_back(bare_path(join_name(name, "state")));
}

// For a leaf such as "optimizer.state.fc.weight.exp_avg", the name of its parameter's state:
// "optimizer.state.fc.weight". Nothing for a leaf outside the optimizers.
std::optional<std::string> LeftoverSorter::optimized_parameter(const std::string& bare) const {
  std::string owner(parent_name(bare));
  for (const std::string& state : optimizer_states_) {
    if (owner != state && is_under(owner, state)) return owner;
  }
  return std::nullopt;
}

// Whether the target optimizer has no state at all for the leaf's parameter, as when that has been
// frozen since. This excuses only state that is keyed by name: a missing position would have
// shifted all the later ones.
bool LeftoverSorter::is_of_frozen_parameter(
    const std::string& bare, const std::unordered_set<std::string>& optimized) const {
  const auto parameter = optimized_parameter(bare);
  return parameter && !optimized.empty() && !optimized.contains(*parameter) &&
         !is_number(last_component(*parameter));
}

void LeftoverSorter::warn_of_positions() {
  if (optimizer_states_.empty()) return;
  for (const SavedIndex::Node& node : saved_.nodes()) {
    const auto* dict = node.value->get_if<Dict>();
    if (dict == nullptr || dict->empty() || !is_number(key_name(dict->begin()->key)) ||
        std::ranges::count(optimizer_states_, bare_path(node.name)) == 0) {
      continue;
    }
    matching_.report.warnings.push_back(
        fmt::format("{} is keyed by position, so the target optimizer's parameters must be in "
                    "the saved order",
                    printable(node.name)));
  }
}

void LeftoverSorter::sort(const std::vector<std::string>& names) {
  std::unordered_set<std::string> optimized;
  if (!optimizer_states_.empty()) {
    for (const std::string& name : names) {
      if (auto owner = optimized_parameter(without_wrappers(name))) optimized.insert(*owner);
    }
  }
  for (SavedIndex::Node& node : saved_.nodes()) {
    if (!node.is_leaf) continue;
    if (node.is_undeclared) {
      matching_.leftovers.push_back(
          {DescribedName{node.name, form_of(*node.value)},
           node.may_surprise ? Leftover::handed_over_with_warning : Leftover::handed_over});
      continue;
    }
    if (node.is_taken) {
      matching_.taken.push_back(std::move(node.name));
      continue;
    }
    const std::string bare = without_wrappers(node.name);
    const bool is_ours = std::ranges::any_of(subtrees_, [&](const std::string& top) {
      return is_under(bare, top) || is_under(node.name, top);
    });
    const bool is_harmless = !is_ours || node.is_spare || !is_tensor(*node.value) ||
                             is_of_frozen_parameter(bare, optimized);
    matching_.leftovers.push_back({DescribedName{node.name, form_of(*node.value)},
                                   is_harmless ? Leftover::unused : Leftover::unexpected});
  }
}

}  // namespace shardwright
