#include "runtime/names/pairing/pairing.h"

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_set>
#include <utility>

#include "runtime/names/match/target_attributes.h"
#include "shard/fail.h"
#include "shard/hash_index.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// The first setting in which two saved groups differ, and which the target does not keep.
std::optional<std::string> find_conflict(const std::string& group_name, const Dict& a,
                                         const Dict& b, const PolicyRules& policy) {
  for (const auto& [one, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    for (const auto& [key, value] : *one) {
      if (lists_parameters(key) || is_tensor(value)) continue;
      const Value* counterpart = other->find(key);
      const std::string name = child_name(group_name, key);
      if ((counterpart == nullptr || *counterpart != value) && !policy.keeps(name)) return name;
    }
  }
  return std::nullopt;
}

// A tool has chosen the saved groups, so the target's author cannot be asked to know them.
// But a setting that the policy keeps would stay in the first group only.
bool may_split_group(const TargetOptimizer& optimizer, const PolicyRules& policy) {
  const Dict& own = *optimizer.dict;
  const auto is_kept = [&](const DictItem& setting) {
    return policy.keeps(child_name(join_name(optimizer.name, "param_groups.0"), setting.key));
  };
  return !optimizer.in_file.order.empty() && own.attributes().contains(attribute::kMaySplitGroup) &&
         std::ranges::none_of(own.at("param_groups").as<List>().at(0).as<Dict>(), is_kept);
}

// Deals the parameters of the target's one group out to the saved groups. Those that were not saved
// go with the first.
void split_group(const TargetOptimizer& optimizer, const Positions& positions, StatePairs& result) {
  const Dict& whole = optimizer.dict->at("param_groups").as<List>().at(0).as<Dict>();
  std::map<std::size_t, Dict> groups;
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const std::size_t source = optimizer.in_file.parameters[positions[i].value_or(0)].group;
    const auto [group, is_new] = groups.try_emplace(source);
    if (is_new)
      group->second = hyperparameters_of(optimizer.in_file.groups.as<List>()[source].as<Dict>());
    for (const auto& [key, list] : whole) {
      if (!lists_parameters(key)) continue;
      if (is_new) group->second[key] = List();
      group->second[key].as<List>().push_back(list.as<List>().at(i));
    }
  }
  result.groups = List();
  result.sources.clear();
  for (auto& [source, group] : groups) {
    result.groups.as<List>().emplace_back(std::move(group));
    result.sources.emplace_back(source);
  }
}

// Each group of the target takes the settings that its first parameter was saved with. Its other
// parameters must have been saved with the same.
void pair_groups(const TargetOptimizer& optimizer, const Positions& positions,
                 const PolicyRules& policy, StatePairs& result) {
  const Parameters& wanted = optimizer.parameters;
  const List& saved_groups = optimizer.in_file.groups.as<List>();
  const std::string groups_name = join_name(optimizer.name, "param_groups");
  List& groups = result.groups.as<List>();
  std::vector<const GroupedParameter*> firsts(groups.size());
  result.sources.resize(groups.size());
  // One that was saved by position goes by its name in the target.
  const auto name_of = [&](const GroupedParameter& saved) {
    const std::size_t position = &saved - optimizer.in_file.parameters.data();
    const std::size_t own = std::ranges::find(positions, position) - positions.begin();
    return quote(saved.name.empty() ? wanted[own].name : saved.name);
  };
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!positions[i]) continue;
    const GroupedParameter& own = optimizer.in_file.parameters[*positions[i]];
    const GroupedParameter*& first = firsts[wanted[i].group];
    const Dict& source = saved_groups[own.group].as<Dict>();
    if (first == nullptr) {
      first = &own;
      result.sources[wanted[i].group] = own.group;
      Dict group = hyperparameters_of(source);
      for (const DictItem& item : groups[wanted[i].group].as<Dict>()) {
        if (lists_parameters(item.key)) group[item.key] = item.value;
      }
      groups[wanted[i].group] = std::move(group);
    }
    if (first->group == own.group || policy.keeps(groups_name)) continue;
    const auto conflict = find_conflict(child_name(groups_name, wanted[i].group),
                                        saved_groups[first->group].as<Dict>(), source, policy);
    if (!conflict) continue;
    if (may_split_group(optimizer, policy)) return split_group(optimizer, positions, result);
    result.fault = fmt::format(
        "{} and {} share a group in the target, but were saved with different values for {}; "
        "`keep` leaves the target's. To have the saved ones, build the saved groups",
        name_of(*first), name_of(own), quote(*conflict));
    return;
  }
}

// The keys that `state` lacks of `fullest`, the largest state in its group. The parameters of one
// group have the same kind of state, so a strict subset of another's keys means damage. A state
// that has other keys as well is of another kind, and lacks nothing.
std::vector<std::string> find_lacking(const Value& state, const Value& fullest) {
  std::vector<std::string> keys;
  if (!state.is<Dict>() || !fullest.is<Dict>()) return keys;
  for (const DictItem& item : fullest.as<Dict>()) {
    if (!state.as<Dict>().contains(item.key)) keys.push_back(key_name(item.key));
  }
  if (state.as<Dict>().size() + keys.size() != fullest.as<Dict>().size()) keys.clear();
  return keys;
}

std::size_t size_of_state(const Value* state) {
  if (state == nullptr) return 0;
  return state->is<Dict>() ? state->as<Dict>().size() : 1;
}

// Whether an entry of the state that no saved group lists belongs to the optimizer as a whole. If
// it could be a parameter's state, then the groups are damaged, or a rule has renamed only one
// side.
bool is_own_entry(const std::string& key, const Value& entry, const Parameters& wanted,
                  const Parameters& saved, const std::vector<const Value*>& states) {
  const auto has_key = [&](const GroupedParameter& one) { return key_name(one.key) == key; };
  if (key.empty() || is_number(key) || std::ranges::any_of(wanted, has_key)) return false;
  const auto is_position = [](const GroupedParameter& one) { return is_number(key_name(one.key)); };
  const bool has_states = std::ranges::any_of(states, [](const Value* s) { return s != nullptr; });
  if (has_states && std::ranges::all_of(saved, is_position)) return true;
  if (key.find('.') != std::string::npos) return false;
  if (size_of_state(&entry) == 0 || !entry.is<Dict>()) return true;
  return has_states && std::ranges::none_of(states, [&](const Value* state) {
           return state != nullptr && state->is<Dict>() &&
                  std::ranges::all_of(state->as<Dict>(), [&](const DictItem& item) {
                    return entry.as<Dict>().contains(item.key);
                  });
         });
}

// The target's own entries that were not saved are cleared, as PyTorch's loader clears them.
void add_unsaved_entries(const Dict& state, StatePairs& result) {
  // Keys are distinct, so if as many are paired as there are, all are.
  const auto is_held = [&](const StatePair& pair) { return state.contains(pair.key); };
  if (std::cmp_equal(std::ranges::count_if(result.of_parameters, is_held), state.size())) return;
  std::unordered_set<std::string> paired;
  for (const StatePair& pair : result.of_parameters) paired.insert(key_name(pair.key));
  for (const StatePair& pair : result.own_entries) paired.insert(key_name(pair.key));
  for (const DictItem& item : state) {
    const auto* key = item.key.get_if<std::string>();
    if (key != nullptr && !paired.contains(*key)) result.own_entries.push_back({*key, *key});
  }
}

}  // namespace

StatePairs pair_state(const TargetOptimizer& optimizer, const Positions& positions,
                      const PolicyRules& policy) {
  const OptimizerInFile& in_file = optimizer.in_file;
  const Parameters& saved = in_file.parameters;
  StatePairs result{.groups = optimizer.dict->at("param_groups")};

  // Some formats turn a number that is a key into text.
  std::deque<std::string> spelled;
  const auto name_of = [&](const Value& key) -> std::string_view {
    return key.is<std::string>() ? key.as<std::string>() : spelled.emplace_back(key_name(key));
  };
  NameIndex keys(in_file.state->size());
  std::vector<const Value*> unclaimed;
  for (const DictItem& item : *in_file.state) {
    if (keys.add(name_of(item.key)).second) unclaimed.push_back(&item.value);
  }
  std::vector<const Value*> states;
  std::vector<const Value*> fullest(in_file.groups.as<List>().size());
  for (const GroupedParameter& parameter : saved) {
    const auto number = keys.find(name_of(parameter.key), states.size());
    const Value* state = number ? std::exchange(unclaimed[*number], nullptr) : nullptr;
    states.push_back(size_of_state(state) > 0 ? state : nullptr);
    if (size_of_state(states.back()) > size_of_state(fullest[parameter.group]))
      fullest[parameter.group] = states.back();
  }
  std::map<std::string, const Value*> unlisted;
  for (std::size_t i = 0; i < unclaimed.size(); ++i) {
    if (unclaimed[i] != nullptr) unlisted.emplace(keys.names()[i], unclaimed[i]);
  }
  for (const auto& [key, entry] : unlisted) {
    if (!is_own_entry(key, *entry, optimizer.parameters, saved, states)) {
      return {.fault = fmt::format("{} has saved state for {}, which none of its groups lists",
                                   quote(optimizer.name), quote(key))};
    }
    result.own_entries.push_back({key, key, entry});
  }

  result.of_parameters.reserve(positions.size());
  for (std::size_t i = 0; i < positions.size(); ++i) {
    StatePair& pair = result.of_parameters.emplace_back(StatePair{optimizer.parameters[i].key});
    if (!positions[i]) continue;
    const GroupedParameter& counterpart = saved[*positions[i]];
    pair.saved_key = key_name(counterpart.key);
    pair.saved_state = states[*positions[i]];
    if (pair.saved_state != nullptr)
      pair.lacks = find_lacking(*pair.saved_state, *fullest[counterpart.group]);
  }
  add_unsaved_entries(optimizer.dict->at("state").as<Dict>(), result);
  pair_groups(optimizer, positions, policy, result);
  return result;
}

}  // namespace shardwright
