#include "runtime/state/target/match_optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "runtime/state/target/optimizer_pairing.h"
#include "runtime/state/target/target_attributes.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

struct StateMatcher {
  void match(const OptimizerPairing::Pair& pair, const Value* parameter) {
    const Value& key = pair.parameter.key;
    const std::string name = child_name(state_name, key);
    if (context.policy.keeps(state_name) || context.policy.keeps(name)) {
      matching.report.kept.push_back(name);
    } else if (!pair.saved_key) {
      note_missing({name, "optimizer state"}, matching, context.policy);
    } else if (pair.saved_state != nullptr) {
      fill(name, pair, join_name(saved_state_name, *pair.saved_key), parameter);
    } else if (state.contains(key)) {
      never_stepped.push_back(name);
      matching.finishers.emplace_back([&all = state, key] { all.erase(key); });
    }
  }

  void fill(const std::string& name, const OptimizerPairing::Pair& pair,
            const std::string& saved_name, const Value* parameter) {
    const Value& saved = *pair.saved_state;
    const Value& key = pair.parameter.key;
    const Value* own = state.find(key);
    const bool are_dicts = own != nullptr && own->is<Dict>() && saved.is<Dict>();
    const Dict held = are_dicts ? own->as<Dict>() : Dict();
    Value unheld = saved;
    Dict unsaved;
    for (const DictItem& item : held) {
      if (!unheld.as<Dict>().erase(item.key)) unsaved[item.key] = item.value;
    }
    std::vector<std::string> needed = pair.lacks;
    for (const Value& part : required_parts) {
      if (saved.is<Dict>() && !saved.as<Dict>().contains(part) &&
          std::ranges::count(needed, key_name(part)) == 0) {
        needed.push_back(key_name(part));
      }
    }
    std::vector<std::string> lacking = needed;
    for (const DictItem& item : unsaved) {
      if (std::ranges::count(lacking, key_name(item.key)) == 0)
        lacking.push_back(key_name(item.key));
    }
    for (const std::string& part : lacking) {
      // No policy can allow half a state, which the optimizer could not step with.
      if (!unsaved.contains(part) && std::ranges::count(needed, part) > 0) {
        matching.mismatch.missing.push_back({join_name(name, part), "optimizer state"});
      } else if (context.policy.keeps(join_name(name, part))) {
        matching.report.kept.push_back(join_name(name, part));
      } else {
        note_missing({join_name(name, part), "optimizer state"}, matching, context.policy);
      }
    }

    const auto fresh =
        std::make_shared<Value>(own != nullptr && !are_dicts
                                    ? *own
                                    : allocate_state(name, saved_name, std::move(unheld), parameter,
                                                     *context.allocator, matching.mismatch));
    for (const DictItem& item : held) {
      if (!unsaved.contains(item.key)) fresh->as<Dict>()[item.key] = item.value;
    }
    replacer.replace(name, *fresh, saved_name, saved);
    matching.finishers.emplace_back([&all = state, key, fresh, unsaved] {
      for (const DictItem& item : unsaved) fresh->as<Dict>()[item.key] = item.value;
      all[key] = std::move(*fresh);
    });
  }

  std::string state_name;
  std::string saved_state_name;
  Dict& state;
  Replacer& replacer;
  const MatchContext& context;
  Matching& matching;
  List required_parts;
  std::vector<std::string> never_stepped;
};

// State that no rank takes belongs to a parameter that has been frozen since, and is no error.
void mark_nodes(const OptimizerInFile& in_file, SavedIndex& saved) {
  for (SavedIndex::Node* node : in_file.group_nodes) saved.take(*node);
  for (const auto& item : in_file.state_nodes) {
    for (SavedIndex::Node* top : item.second) {
      for (SavedIndex::Node& node : saved.subtree(*top)) {
        node.is_spare = true;
        node.is_taken = node.is_taken || (node.is_leaf && node.value->is<Dict>());
      }
    }
  }
}

// Adds the target's own entries that were not saved, which PyTorch's loader clears too.
std::vector<OptimizerPairing::Pair> own_entries_of(const Dict& state,
                                                   const OptimizerPairing& pairing) {
  std::vector<OptimizerPairing::Pair> entries = pairing.own_entries;
  if (state.empty()) return entries;
  std::unordered_set<std::string> paired;
  for (const auto& pair : pairing.pairs) paired.insert(key_name(pair.parameter.key));
  for (const auto& pair : entries) paired.insert(key_name(pair.parameter.key));
  for (const DictItem& item : state) {
    if (!item.key.is<std::string>() || paired.contains(item.key.as<std::string>())) continue;
    OptimizerPairing::Pair& pair = entries.emplace_back();
    pair.parameter.key = item.key;
    pair.saved_key = item.key.as<std::string>();
  }
  return entries;
}

void match_groups(const std::string& name, Dict& optimizer, const OptimizerInFile& in_file,
                  const OptimizerPairing& pairing, const OptimizerMatching& how) {
  const std::string groups_name = join_name(name, "param_groups");
  if (in_file.has_settings) {
    const bool is_object = std::as_const(optimizer).attributes().contains(attribute::kParameters);
    how.schedules.note_regrouping({name, is_object, in_file.groups.as<List>(), pairing.sources});
    how.replacer.replace(groups_name, optimizer.at("param_groups"),
                         join_name(in_file.name, "param_groups"), pairing.groups);
  } else if (how.models.context.policy.keeps(groups_name)) {
    how.matching.report.kept.push_back(groups_name);
  } else {
    note_missing({groups_name, "list"}, how.matching, how.models.context.policy);
  }
}

}  // namespace

void match_optimizer(const std::string& name, Dict& optimizer, const Parameters& wanted,
                     const OptimizerInFile& in_file, const OptimizerMatching& how) {
  const MatchContext& context = how.models.context;
  std::vector<std::string>& faults = how.matching.mismatch.other;
  mark_nodes(in_file, how.models.saved);
  const ParameterPairs parameters = pair_parameters(name, optimizer, wanted, in_file, how.models);
  if (!parameters.fault.empty()) return faults.push_back(parameters.fault);
  const OptimizerPairing pairing = pair_optimizers(name, optimizer.at("param_groups"), wanted,
                                                   in_file, parameters, context.policy);
  std::ranges::copy(pairing.faults, std::back_inserter(faults));
  if (!pairing.faults.empty()) return;

  StateMatcher matcher{join_name(name, "state"),
                       join_name(in_file.name, "state"),
                       optimizer.at("state").as<Dict>(),
                       how.replacer,
                       context,
                       how.matching};
  const auto match = [&](const OptimizerPairing::Pair& pair, const Value* parameter) {
    if (pair.saved_key && pair.saved_state != nullptr) {
      for (SavedIndex::Node* node : in_file.state_nodes.at(*pair.saved_key))
        how.models.saved.take(*node);
    }
    matcher.match(pair, parameter);
  };
  for (const auto& entry : own_entries_of(matcher.state, pairing)) match(entry, nullptr);
  if (const Value* parts = std::as_const(optimizer).attributes().find(attribute::kRequiredState))
    matcher.required_parts = parts->as<List>();
  for (std::size_t i = 0; i < pairing.pairs.size(); ++i)
    match(pairing.pairs[i], parameters.tensors[i]);
  match_groups(name, optimizer, in_file, pairing, how);

  std::vector<std::string>& warnings = how.matching.report.warnings;
  if (parameters.is_unchecked && !in_file.state.empty()) {
    warnings.push_back(
        fmt::format("{} is matched by position, so the target optimizer's parameters must be in "
                    "the saved order",
                    printable(matcher.state_name)));
  }
  if (!matcher.never_stepped.empty()) {
    warnings.push_back(fmt::format("never stepped before the save, and so cleared: {}",
                                   fmt::join(summarise_names(matcher.never_stepped, 3), "; ")));
  }
}

}  // namespace shardwright
