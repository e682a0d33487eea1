#include "runtime/state/target/optimizer_pairing.h"

#include <algorithm>
#include <map>

#include "shard/any_tensor.h"
#include "shard/components.h"
#include "shard/fail.h"
#include "shard/labels.h"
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

void lay_over_groups(const std::string& name, const Parameters& wanted, const Parameters& saved,
                     const Positions& positions, const List& saved_groups,
                     const PolicyRules& policy, OptimizerPairing& pairing) {
  List& groups = pairing.groups.as<List>();
  std::vector<const GroupedParameter*> firsts(groups.size());
  pairing.sources.resize(groups.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!positions[i]) continue;
    const GroupedParameter& own = saved[*positions[i]];
    const GroupedParameter*& first = firsts[wanted[i].group];
    const Dict& source = saved_groups[own.group].as<Dict>();
    if (first == nullptr) {
      first = &own;
      pairing.sources[wanted[i].group] = own.group;
      Dict group = hyperparameters_of(source);
      for (const DictItem& item : groups[wanted[i].group].as<Dict>()) {
        if (lists_parameters(item.key)) group[item.key] = item.value;
      }
      groups[wanted[i].group] = std::move(group);
    }
    if (first->group == own.group || policy.keeps(join_name(name, "param_groups"))) continue;
    const auto conflict =
        find_conflict(join_name(name, fmt::format("param_groups.{}", wanted[i].group)),
                      saved_groups[first->group].as<Dict>(), source, policy);
    if (!conflict) continue;
    pairing.faults.push_back(fmt::format(
        "{} and {} share a group in the target, but were saved with different values for {}; "
        "`keep` leaves the target's",
        quote(first->name), quote(own.name), quote(*conflict)));
    return;
  }
}

// The parameters of one group have one kind of state, so a part of another's is a damaged one.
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

// Whether state that no saved group lists is the optimizer's own. If it could be that of a
// parameter, then the groups are damaged or a rule has renamed only one side.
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

}  // namespace

OptimizerPairing pair_optimizers(const std::string& name, const Value& groups,
                                 const Parameters& wanted, const OptimizerInFile& in_file,
                                 const ParameterPairs& parameters, const PolicyRules& policy) {
  const Parameters& saved = in_file.parameters;
  const Value& saved_groups = in_file.groups;
  const Positions& positions = parameters.positions;
  OptimizerPairing pairing{.groups = groups};

  // Some formats turn a number that is a key into text.
  std::map<std::string, const Value*> unlisted;
  for (const DictItem& item : in_file.state) unlisted.emplace(key_name(item.key), &item.value);
  std::vector<const Value*> states;
  std::vector<const Value*> fullest(saved_groups.as<List>().size());
  for (const GroupedParameter& parameter : saved) {
    auto item = unlisted.extract(key_name(parameter.key));
    states.push_back(item && size_of_state(item.mapped()) > 0 ? item.mapped() : nullptr);
    if (size_of_state(states.back()) > size_of_state(fullest[parameter.group]))
      fullest[parameter.group] = states.back();
  }
  for (const auto& [key, entry] : unlisted) {
    if (!is_own_entry(key, *entry, wanted, saved, states)) {
      pairing.faults.push_back(fmt::format(
          "{} has saved state for {}, which none of its groups lists", quote(name), quote(key)));
      return pairing;
    }
    OptimizerPairing::Pair& pair = pairing.own_entries.emplace_back();
    pair.parameter.key = key;
    pair.saved_key = key;
    pair.saved_state = entry;
  }

  for (std::size_t i = 0; i < positions.size(); ++i) {
    auto& pair = pairing.pairs.emplace_back(OptimizerPairing::Pair{wanted[i]});
    if (!positions[i]) continue;
    const GroupedParameter& counterpart = saved[*positions[i]];
    pair.saved_key = key_name(counterpart.key);
    pair.saved_state = states[*positions[i]];
    if (pair.saved_state != nullptr)
      pair.lacks = find_lacking(*pair.saved_state, *fullest[counterpart.group]);
  }
  lay_over_groups(name, wanted, saved, positions, saved_groups.as<List>(), policy, pairing);
  return pairing;
}

Value allocate_state(const std::string& name, const std::string& saved_name, Value saved,
                     const Value* parameter, Allocator& allocator, Mismatch& mismatch) {
  walk(saved, [&](const std::string& path, Value& node) {
    if (!is_tensor(node)) return true;
    const EntryPtr entry = entry_of(node);
    const bool is_alike = parameter != nullptr && shape_of(*parameter) == entry->shape;
    if (parameter != nullptr && !is_alike && is_moment(path)) {
      mismatch.misfits.push_back({join_name(name, path), join_name(saved_name, path),
                                  form_of(*parameter), form_of(node),
                                  "a moment has its parameter's shape"});
    }
    const std::string tensor_name = join_name(name, path);
    const profile::Labelled labelled({.tensor = tensor_name});
    // A defective entry is refused by name later, whatever size it claims.
    node = entry->defect().empty()
               ? allocator.allocate(entry->shape, entry->dtype,
                                    is_alike && path != "step" ? parameter : nullptr)
               : Tensor();
    return false;
  });
  return saved;
}

}  // namespace shardwright
