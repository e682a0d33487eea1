#include "runtime/load/match_optimizer.h"

#include <algorithm>
#include <utility>

#include "runtime/load/hosted.h"
#include "runtime/load/optimizer_pairing.h"
#include "runtime/optimizer/owners.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// For each pair, the target's tensor that is the parameter, or null.
std::vector<const Value*> find_parameters(const Dict& optimizer, const OptimizerPairing& pairing,
                                          const TargetTensors& tensors) {
  if (const Value* given = optimizer.attributes().find(kOptimizedParameters)) {
    std::vector<const Value*> all;
    for (const Value& parameter : given->as<List>()) all.push_back(&parameter);
    return all;
  }
  std::vector<GroupedParameter> parameters;
  for (const auto& pair : pairing.pairs) parameters.push_back(pair.parameter);
  std::vector<const Value*> found(parameters.size());
  if (!all_have_names(parameters)) return found;
  std::vector<std::string_view> names;
  for (const auto& tensor : tensors) names.push_back(tensor.first);
  for (const OwningModel& model : find_owners(parameters, names)) {
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (found[i] == nullptr && model.tensors[i]) found[i] = tensors[*model.tensors[i]].second;
    }
  }
  return found;
}

struct StateMatcher {
  // `saved` is null unless the pair has saved state.
  void match(const OptimizerPairing::Pair& pair, const SavedIndex::Node* saved,
             const Value* parameter) {
    const Value& key = pair.parameter.key;
    const std::string name = child_name(state_name, key);
    if (context.policy.keeps(state_name) || context.policy.keeps(name)) {
      matching.report.kept.push_back(name);
    } else if (!pair.saved_key) {
      note_missing({name, "optimizer state"}, matching, context.policy);
    } else if (saved != nullptr) {
      fill(name, pair, *saved, parameter);
    } else if (state.contains(key)) {
      never_stepped.push_back(name);
      matching.finishers.emplace_back([&all = state, key] { all.erase(key); });
    }
  }

  void fill(const std::string& name, const OptimizerPairing::Pair& pair,
            const SavedIndex::Node& saved, const Value* parameter) {
    const Value& key = pair.parameter.key;
    const Value* own = state.find(key);
    const bool are_dicts = own != nullptr && own->is<Dict>() && saved.value->is<Dict>();
    const Dict held = are_dicts ? own->as<Dict>() : Dict();
    Value unheld = *saved.value;
    Dict unsaved;
    for (const DictItem& item : held) {
      if (!unheld.as<Dict>().erase(item.key)) unsaved[item.key] = item.value;
    }
    std::vector<std::string> lacking = pair.lacks;
    for (const DictItem& item : unsaved) {
      if (std::ranges::count(lacking, key_name(item.key)) == 0)
        lacking.push_back(key_name(item.key));
    }
    for (const std::string& part : lacking) {
      if (!context.policy.keeps(join_name(name, part)))
        note_missing({join_name(name, part), "optimizer state"}, matching, context.policy);
    }

    const auto fresh = std::make_shared<Value>(
        own != nullptr && !are_dicts ? *own
                                     : allocate_state(name, saved.name, unheld, parameter,
                                                      *context.allocator, matching.mismatch));
    for (const DictItem& item : held) fresh->as<Dict>()[item.key] = item.value;
    replacer.replace(name, *fresh, saved.name, *saved.value);
    matching.finishers.emplace_back([&all = state, key, fresh, unsaved] {
      for (const DictItem& item : unsaved) fresh->as<Dict>()[item.key] = item.value;
      all[key] = std::move(*fresh);
    });
  }

  std::string state_name;
  Dict& state;
  Replacer& replacer;
  const MatchContext& context;
  Matching& matching;
  std::vector<std::string> never_stepped;
};

}  // namespace

bool match_optimizer(const std::string& name, Dict& optimizer, const TargetTensors& tensors,
                     SavedIndex& saved, Replacer& replacer, const MatchContext& context,
                     Matching& matching) {
  const std::vector names{join_name(name, "param_groups"), join_name(name, "state")};
  const auto nodes = saved.match(names, context.policy.matches_wrappers());
  SavedIndex::Node* groups = nodes[0];
  SavedIndex::Node* state = nodes[1];
  if (groups == nullptr) return false;
  const auto pairing = pair_optimizers(name, optimizer.at("param_groups"), *groups->value,
                                       state != nullptr ? state->value : nullptr, context.policy);
  if (!pairing) return false;
  saved.take(*groups);
  std::unordered_map<const Value*, SavedIndex::Node*> node_of;
  for (SavedIndex::Node& node :
       state != nullptr ? saved.subtree(*state) : std::span<SavedIndex::Node>()) {
    node_of[node.value] = &node;
    // What belongs to a parameter that has been frozen since, or is another stage's.
    node.is_spare = true;
    node.is_taken = node.is_taken || (node.is_leaf && node.value->is<Dict>());
  }
  std::ranges::copy(pairing->faults, std::back_inserter(matching.mismatch.other));
  if (!pairing->faults.empty()) return true;

  StateMatcher matcher{names[1], optimizer.at("state").as<Dict>(), replacer, context, matching};
  const std::vector<const Value*> parameters = find_parameters(optimizer, *pairing, tensors);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    SavedIndex::Node* node = node_of[pairing->pairs[i].saved_state];
    if (node != nullptr) saved.take(*node);
    matcher.match(pairing->pairs[i], node, parameters[i]);
  }
  replacer.replace(names[0], optimizer.at("param_groups"), groups->name, pairing->groups);
  if (std::as_const(optimizer).attributes().contains(kOptimizedParameters))
    optimizer.attributes()[kSavedGroups] =
        Tuple{groups->value->as<List>().size(), pairing->sources};

  std::vector<std::string>& warnings = matching.report.warnings;
  if (pairing->is_by_position) {
    warnings.push_back(
        fmt::format("{} is matched by position, so the target optimizer's parameters must be in "
                    "the saved order",
                    printable(names[1])));
  }
  if (!matcher.never_stepped.empty()) {
    warnings.push_back(fmt::format("never stepped before the save, and so cleared: {}",
                                   fmt::join(summarise_names(matcher.never_stepped, 3), "; ")));
  }
  return true;
}

}  // namespace shardwright
