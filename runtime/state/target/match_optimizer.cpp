#include "runtime/state/target/match_optimizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "runtime/names/match/target_attributes.h"
#include "runtime/state/target/optimizer_hints.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/labels.h"
#include "shard/names.h"
#include "shard/subclasses.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

class OptimizerMatcher {
 public:
  OptimizerMatcher(const TargetOptimizer& optimizer, const ModelEvidence& models,
                   const MatchContext& context, MatchResults& results)
      : optimizer_(optimizer), models_(models), context_(context), results_(results) {}

  void run() {
    mark_saved_nodes();
    const ParameterPairs parameters = pair_parameters(optimizer_, models_);
    if (!parameters.fault.empty()) return matching_.mismatch.other.push_back(parameters.fault);
    const StatePairs pairs = pair_state(optimizer_, parameters.positions, context_.policy);
    if (!pairs.fault.empty()) return matching_.mismatch.other.push_back(pairs.fault);

    for (const StatePair& entry : pairs.own_entries) match_state(entry, {}, {});
    const Value* hint = hints_.find(attribute::kRequiredState);
    const List required = hint != nullptr ? hint->as<List>() : List();
    const std::vector<bool> is_elsewhere =
        listed_parameters(hints_.find(attribute::kHeldElsewhere), pairs.of_parameters.size());
    const std::vector<bool> is_left_out = left_out_as_frozen(optimizer_);
    for (std::size_t i = 0; i < pairs.of_parameters.size(); ++i) {
      if (!is_elsewhere[i] && (parameters.positions[i] || !is_left_out[i]))
        match_state(pairs.of_parameters[i], {parameters.tensors[i], i}, required);
    }
    match_groups(pairs);

    if (parameters.is_unchecked && !in_file_.state->empty()) {
      matching_.report.warnings.push_back(
          fmt::format("{} is matched by position, so the target optimizer's parameters must be in "
                      "the saved order",
                      printable(state_name_)));
    }
    if (parameters.is_by_trainers_rule) {
      matching_.report.warnings.push_back(fmt::format(
          "{} was saved by position, and is matched as Trainer lists a model's parameters, so the "
          "same ones must be frozen. If your own code built that optimizer, build it alike, and "
          "load "
          "it from the file optimizer.pt",
          printable(state_name_)));
    }
    if (!never_stepped_.empty()) {
      matching_.report.warnings.push_back(
          fmt::format("never stepped before the save, and so cleared: {}",
                      fmt::join(summarise_names(never_stepped_, 3), "; ")));
    }
  }

 private:
  // The parameter that a state belongs to. An entry of the optimizer as a whole has neither field.
  struct Owner {
    const Value* tensor = nullptr;
    std::optional<std::size_t> position;
  };

  // Saved state that no rank takes belongs to a parameter that has been frozen since, and is no
  // error. An empty dict there holds nothing, and so is not even worth reporting as unused.
  void mark_saved_nodes() {
    for (SavedIndex::Node* node : in_file_.group_nodes) models_.saved.take(*node);
    for (const auto& [key, tops] : in_file_.state_nodes) {
      for (SavedIndex::Node* top : tops) {
        for (SavedIndex::Node& node : models_.saved.subtree(*top)) {
          node.is_spare = true;
          node.is_taken = node.is_taken || (node.is_leaf && node.value->is<Dict>());
        }
      }
    }
  }

  // For something of the target's that the checkpoint lacks.
  void keep_or_miss(const std::string& name, const char* form) {
    if (context_.policy.keeps(name)) return matching_.report.kept.push_back(name);
    note_missing({name, form}, matching_, context_.policy);
  }

  // `required` has the keys without which the optimizer could not use the state.
  void match_state(const StatePair& pair, const Owner& owner, const List& required) {
    const std::string name = child_name(state_name_, pair.key);
    if (pair.saved_state != nullptr) {
      for (SavedIndex::Node* node : in_file_.state_nodes.at(*pair.saved_key))
        models_.saved.take(*node);
    }
    if (context_.policy.keeps(state_name_) || context_.policy.keeps(name)) {
      matching_.report.kept.push_back(name);
    } else if (!pair.saved_key) {
      note_missing({name, kStateForm}, matching_, context_.policy);
    } else if (pair.saved_state != nullptr) {
      fill_state(name, pair, owner, required);
    } else if (state_.contains(pair.key)) {
      never_stepped_.push_back(name);
      matching_.finishers.emplace_back([&state = state_, key = pair.key] { state.erase(key); });
    }
  }

  // What both sides have is loaded in place, what only the checkpoint has gets new memory, and what
  // only the target has stays. The target sees none of that until the finishers run.
  void fill_state(const std::string& name, const StatePair& pair, const Owner& owner,
                  const List& required) {
    const Value& saved = *pair.saved_state;
    const std::string saved_name = join_name(join_name(in_file_.name, "state"), *pair.saved_key);
    Value* own = state_.find(pair.key);
    const bool are_dicts = own != nullptr && own->is<Dict>() && saved.is<Dict>();
    const Dict none;
    const Dict& held = are_dicts ? own->as<Dict>() : none;
    Dict only_held;
    for (const DictItem& item : held) {
      if (!saved.as<Dict>().contains(item.key)) only_held[item.key] = item.value;
    }
    note_lacking_parts(name, pair, required, only_held);
    if (are_dicts && only_held.empty() && held.size() == saved.as<Dict>().size())
      return results_.replacer.replace(name, *own, saved_name, saved);

    Value only_saved = saved;
    for (const DictItem& item : held) only_saved.as<Dict>().erase(item.key);
    const auto fresh = std::make_shared<Value>(
        own != nullptr && !are_dicts ? *own
                                     : allocate(name, saved_name, std::move(only_saved), owner));
    for (const DictItem& item : held) {
      if (!only_held.contains(item.key)) fresh->as<Dict>()[item.key] = item.value;
    }
    results_.replacer.replace(name, *fresh, saved_name, saved);
    matching_.finishers.emplace_back([&state = state_, key = pair.key, fresh, only_held] {
      for (const DictItem& item : only_held) fresh->as<Dict>()[item.key] = item.value;
      state[key] = std::move(*fresh);
    });
  }

  void note_lacking_parts(const std::string& name, const StatePair& pair, const List& required,
                          const Dict& only_held) {
    std::vector<std::string> lacking = pair.lacks;
    const auto add = [&](const Value& key) {
      if (std::ranges::count(lacking, key_name(key)) == 0) lacking.push_back(key_name(key));
    };
    for (const Value& key : required) {
      if (pair.saved_state->is<Dict>() && !pair.saved_state->as<Dict>().contains(key)) add(key);
    }
    const std::size_t needed = lacking.size();
    for (const DictItem& item : only_held) add(item.key);
    for (std::size_t i = 0; i < lacking.size(); ++i) {
      // If neither side has a needed part, no policy can allow it: the optimizer could not step.
      if (i < needed && !only_held.contains(lacking[i])) {
        matching_.mismatch.missing.push_back({join_name(name, lacking[i]), kStateForm});
      } else {
        keep_or_miss(join_name(name, lacking[i]), kStateForm);
      }
    }
  }

  // `saved` with new memory, in the saved dtype, in the place of each tensor. Those that have the
  // parameter's shape are sharded and placed as it is.
  Value allocate(const std::string& name, const std::string& saved_name, Value saved,
                 const Owner& owner) {
    const Value* parameter = owner.tensor;
    walk(saved, [&](const std::string& path, Value& node) {
      if (subclass_of(node) != nullptr) {
        node = make_subclass(join_name(name, path), node, owner, path);
        return false;
      }
      if (!is_tensor(node)) return true;
      const EntryPtr entry = entry_of(node);
      const std::string tensor_name = join_name(name, path);
      const bool is_alike = parameter != nullptr && shape_of(*parameter) == entry->shape;
      if (parameter != nullptr && !is_alike && is_moment(path)) {
        matching_.mismatch.misfits.push_back({tensor_name, join_name(saved_name, path),
                                              form_of(*parameter), form_of(node),
                                              "a moment has its parameter's shape"});
      }
      const profile::Labelled labelled({.tensor = tensor_name});
      node = context_.allocator->allocate_for(*entry,
                                              is_alike && path != "step" ? parameter : nullptr);
      return false;
    });
    return saved;
  }

  // The parts of the subclass that the optimizer itself would have under `key`. If there is none,
  // this notes a misfit and gives `saved` without its tensors.
  Value make_subclass(const std::string& name, const Value& saved, const Owner& owner,
                      const std::string& key) {
    const Value* hint = hints_.find(attribute::kSubclassMaker);
    Value made = "only the optimizer itself can make that class; pass it, and not its state dict";
    if (hint != nullptr && owner.position) {
      auto& maker = dynamic_cast<SubclassMaker&>(*hint->as<StatefulPtr>());
      made = maker.make(*owner.position, key, *subclass_of(saved));
    }
    if (subclass_of(made) != nullptr) return made;
    matching_.mismatch.other.push_back(
        fmt::format("{} was saved as {}, but {}", quote(name),
                    printable(subclass_of(saved)->substr(0, subclass_of(saved)->find(" with "))),
                    made.as<std::string>()));
    return Dict{{kSubclassKey, *subclass_of(saved)}};
  }

  void match_groups(const StatePairs& pairs) {
    const std::string name = join_name(optimizer_.name, "param_groups");
    if (!in_file_.has_settings) return keep_or_miss(name, "list");
    if (pairs.sources.size() > optimizer_.dict->at("param_groups").as<List>().size()) {
      matching_.report.warnings.push_back(fmt::format(
          "{} now has the {} parameter groups that were saved, since their settings differ",
          quote(optimizer_.name), pairs.sources.size()));
    }
    results_.schedules.note_regrouping({optimizer_.name, hints_.contains(attribute::kParameters),
                                        in_file_.groups.as<List>(), pairs.sources});
    results_.replacer.replace(name, optimizer_.dict->at("param_groups"),
                              join_name(in_file_.name, "param_groups"), pairs.groups);
  }

  static constexpr const char* kStateForm = "optimizer state";

  const TargetOptimizer& optimizer_;
  const ModelEvidence& models_;
  const MatchContext& context_;
  MatchResults& results_;
  Matching& matching_ = results_.matching;
  const OptimizerInFile& in_file_ = optimizer_.in_file;
  const Dict& hints_ = std::as_const(*optimizer_.dict).attributes();
  Dict& state_ = optimizer_.dict->at("state").as<Dict>();
  const std::string state_name_ = join_name(optimizer_.name, "state");
  std::vector<std::string> never_stepped_;
};

}  // namespace

void match_optimizer(const TargetOptimizer& optimizer, const ModelEvidence& models,
                     const MatchContext& context, MatchResults& results) {
  OptimizerMatcher(optimizer, models, context, results).run();
}

}  // namespace shardwright
