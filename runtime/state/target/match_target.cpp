#include <algorithm>
#include <unordered_set>
#include <utility>

#include "runtime/names/match/target_attributes.h"
#include "runtime/names/match/wrappers.h"
#include "runtime/names/scales/scaled_weights.h"
#include "runtime/state/target/growing_state.h"
#include "runtime/state/target/leftovers.h"
#include "runtime/state/target/match_module.h"
#include "runtime/state/target/match_optimizer.h"
#include "runtime/state/target/per_rank.h"
#include "runtime/state/target/pickled_arrays.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/hash_index.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using Node = SavedIndex::Node;

// Whatever lies in a growing state may grow too, except the state of a module or an optimizer.
bool may_grow(const Value& value, bool parent_may_grow) {
  const auto* dict = value.get_if<Dict>();
  if (dict == nullptr) return parent_may_grow;
  return dict->attributes().contains(attribute::kMayGrow) ||
         (parent_may_grow && !dict->attributes().contains(kMetadataAttribute) &&
          !is_optimizer(*dict));
}

bool gains_values(const Value& value) {
  return value.is<Dict>() && value.as<Dict>().attributes().contains(attribute::kGainsValues);
}

// First add() walks the target, and lists the names to look for. Then match_all() looks them all up
// at once, since a name can be paired through wrappers only in view of the others, and deals with
// each by its kind.
class TargetMatcher {
 public:
  TargetMatcher(const MatchContext& context, const Value& saved, MatchResults& results)
      : context_(context),
        saved_(saved),
        results_(results),
        matching_(results.matching),
        replacer_(results.replacer) {
    for (const Node& node : saved_.nodes()) {
      if (node.is_leaf && !is_tensor(*node.value) && holds_pickled_array(*node.value))
        leaves_with_arrays_.insert(without_wrappers(node.name));
    }
  }

  void run(const Target& target) {
    if (target.whole != nullptr) {
      Node& root = saved_.nodes().front();
      saved_.take(root);
      replacer_.replace(root.name, *target.whole, root.name, *root.value);
    } else if (target.object != nullptr) {
      add_object("", *target.object);
      sorter_.claim_all();
    } else {
      results_.schedules.note_state("", *target.state);
      add_items("", *target.state, false);
      sorter_.claim_keys_of(*target.state);
    }
    match_all([&] {
      if (target.whole == nullptr && matching_.mismatch.empty())
        target.allocator->check(matching_.new_records, matching_.report.kept);
    });
  }

 private:
  // A part of the target to look for in the checkpoint. Its name is at the same position of
  // `names_`.
  struct Lookup {
    enum class Kind : char {
      value,
      // A plain value in a growing container, which the checkpoint need not have.
      optional_value,
      // A container whose items are looked for one by one, and which may then grow.
      container,
      // A key of a module's state dict, which the module's hooks get to see.
      module_key,
    };
    Kind kind = Kind::value;
    Value* value = nullptr;
    bool may_grow = false;
    // For a module's key: the module's position in `scopes_`, and the key.
    std::size_t scope = 0;
    std::string key;
    // What was found, if anything.
    Node* node = nullptr;
  };

  // A module's hooks may have its tensors filled at once, which cannot be undone. So modules come
  // last, when all else is known to fit. But if the checkpoint lacks one of their keys, a hook may
  // rename a parameter, and the optimizers must know of that. Then modules come first.
  void match_all(const std::function<void()>& check_values) {
    find_optimizers();
    match_names();
    const bool may_rename =
        !optimizers_.empty() && std::ranges::any_of(lookups_, [](const Lookup& one) {
          return one.kind == Lookup::Kind::module_key && one.node == nullptr;
        });
    if (may_rename) match_modules(false);
    match_optimizers();
    match_plain_values();
    check_values();
    if (!may_rename) match_modules(!optimizers_.empty());
    sorter_.warn_of_positions();
    sorter_.sort(names_);
  }

  void look_for(std::string name, Lookup wanted) {
    names_.push_back(std::move(name));
    lookups_.push_back(std::move(wanted));
  }

  void add_items(const std::string& name, Dict& dict, bool grows) {
    const bool is_one = is_optimizer(dict);
    std::optional<Parameters> parameters;
    if (is_one && dict.at("state").is<Dict>()) parameters = parameters_of(dict.at("param_groups"));
    if (parameters) {
      optimizers_.push_back({name, &dict, std::move(*parameters)});
    } else if (is_one) {
      add_by_names(name, dict);
    }
    for (DictItem& item : dict) {
      if (is_one && (item.key == Value("state") || item.key == Value("param_groups"))) continue;
      add(child_name(name, item.key), item.value, grows);
    }
  }

  // Has an optimizer matched name by name, like any dict. This is for one whose groups do not list
  // their parameters, in the target or in the checkpoint.
  void add_by_names(const std::string& name, Dict& optimizer) {
    sorter_.note_optimizer(name);
    for (const char* key : {"state", "param_groups"})
      add(join_name(name, key), optimizer.at(key), false);
  }

  void add_object(const std::string& name, Stateful& object) {
    const auto look_for_key = [&](const std::string& key, Value* value) {
      look_for(join_name(name, key), {Lookup::Kind::module_key, value, false, scopes_.size(), key});
    };
    if (auto* module = dynamic_cast<Module*>(&object)) {
      for (DictItem& item : module_states_.emplace_back(module->state_dict()))
        look_for_key(key_name(item.key), &item.value);
      scopes_.push_back({name, module});
    } else if (auto* hosted = dynamic_cast<HostedModule*>(&object)) {
      for (const std::string& key : hosted->keys()) look_for_key(key, nullptr);
      scopes_.push_back({name, nullptr, hosted});
    } else {
      add_items(name, replacer_.borrow_state(object).as<Dict>(), false);
    }
  }

  // Whether a value is looked for under its own name, and not item by item. That holds for tensors,
  // for what the policy keeps, and for most values that have nothing to be loaded in place.
  bool is_matched_whole(const std::string& name, const Value& value, bool grows) const {
    if (is_tensor(value) || value.is<PerRank>() || context_.policy.keeps(name)) return true;
    if (const auto* dict = value.get_if<Dict>())
      return dict->empty() || (!has_live_parts(value) && (grows || find_name_collision(*dict)));
    // A scheduler's rates may be tensors, and must still follow their groups.
    const bool is_rearranged =
        is_setting_by_group(last_component(name)) || (grows && context_.policy.may_resize(name));
    const bool is_saved_whole =
        !leaves_with_arrays_.empty() && leaves_with_arrays_.contains(without_wrappers(name));
    return !has_live_parts(value) ||
           ((is_rearranged || is_saved_whole) && !any_node(value, is_stateful));
  }

  void add(const std::string& name, Value& value, bool parent_grows, bool is_optional = true) {
    auto* dict = value.get_if<Dict>();
    const bool grows = may_grow(value, parent_grows);
    if (dict != nullptr) results_.schedules.note_state(name, *dict);
    if (is_matched_whole(name, value, grows)) {
      is_optional = is_optional && parent_grows && !has_live_parts(value);
      return look_for(
          name, {is_optional ? Lookup::Kind::optional_value : Lookup::Kind::value, &value, grows});
    }
    if (const auto* object = value.get_if<StatefulPtr>()) {
      if (!*object) fail<UsageError>("{} is a null pointer", quote(name));
      return add_object(name, **object);
    }
    if (grows || value.is<Object>() || gains_values(value))
      look_for(name, {Lookup::Kind::container, &value, grows});
    if (dict != nullptr) return add_items(name, *dict, grows);
    for_each_child(
        value, [&](const Value& key, Value& child) { add(child_name(name, key), child, grows); });
  }

  void find_optimizers() {
    for (TargetOptimizer& optimizer : std::exchange(optimizers_, {})) {
      auto in_file = find_optimizer(optimizer.name, optimizer.dict->at("param_groups"), saved_,
                                    context_.policy);
      if (in_file) {
        optimizer.in_file = std::move(*in_file);
        optimizers_.push_back(std::move(optimizer));
      } else {
        add_by_names(optimizer.name, *optimizer.dict);
      }
    }
  }

  void match_names() {
    NameIndex seen(names_.size());
    for (const std::string& name : names_) {
      if (!seen.add(name).second) fail<UsageError>("the target has the name {} twice", quote(name));
    }
    const std::vector<Node*> nodes = saved_.match(names_, context_.policy.matches_wrappers());
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      Lookup& wanted = lookups_[i];
      wanted.node = nodes[i];
      if (wanted.kind == Lookup::Kind::container) continue;
      if (nodes[i] != nullptr) {
        saved_.take(*nodes[i]);
        if (nodes[i]->is_ambiguous) {
          matching_.mismatch.other.push_back(
              fmt::format("two paths in the checkpoint have the name {}", quote(nodes[i]->name)));
        }
      }
      if (wanted.kind == Lookup::Kind::module_key) {
        scopes_[wanted.scope].keys.emplace_back(wanted.key, nodes[i]);
        if (nodes[i] != nullptr && wanted.key.ends_with("_extra_state"))
          replacer_.note_kinds_under(names_[i], nodes[i]->name);
      } else if (is_tensor(*wanted.value)) {
        match_tensor(names_[i], *wanted.value, nodes[i]);
      }
    }
  }

  // Runs the modules' hooks, and records the names from which they load renamed tensors.
  void match_modules(bool are_optimizers_matched) {
    std::unordered_map<std::string, const Node*> sources;
    for (const ModuleScope& scope : scopes_) {
      for (Renamed& renamed : match_module(scope, saved_, context_, matching_))
        sources.emplace(std::move(renamed.name), renamed.saved);
    }
    for (std::size_t i = 0; i < lookups_.size() && !sources.empty(); ++i) {
      const auto source = sources.find(names_[i]);
      if (source == sources.end() || source->second == lookups_[i].node) continue;
      lookups_[i].node = &saved_.nodes()[source->second - saved_.nodes().data()];
      if (are_optimizers_matched && is_optimized(names_[i])) {
        matching_.mismatch.other.push_back(fmt::format(
            "a hook loads {} from {}, though the checkpoint has both, and optimizer state cannot "
            "follow that; rename them with a rule instead",
            quote(names_[i]), quote(source->second->name)));
      }
    }
  }

  // Whether a saved optimizer has state for the tensor of this name.
  bool is_optimized(const std::string& name) const {
    const std::string bare = without_wrappers(name);
    return std::ranges::any_of(optimizers_, [&](const TargetOptimizer& optimizer) {
      return std::ranges::any_of(optimizer.in_file.state_nodes, [&](const auto& item) {
        return ends_in(bare, without_wrappers(item.first));
      });
    });
  }

  void match_optimizers() {
    if (optimizers_.empty() && !sorter_.has_optimizers()) return;
    std::vector<ModelTensor> tensors;
    for (std::size_t i = 0; i < lookups_.size(); ++i) {
      const Lookup& wanted = lookups_[i];
      if (wanted.value == nullptr || is_tensor(*wanted.value)) {
        tensors.push_back({names_[i], wanted.value, wanted.node});
      } else if (wanted.kind != Lookup::Kind::container) {
        results_.schedules.note_rates(names_[i], *wanted.value);
      }
    }
    const ModelEvidence models{tensors, saved_, context_.catalog, context_.policy};
    for (const TargetOptimizer& optimizer : optimizers_)
      match_optimizer(optimizer, models, context_, results_);
  }

  void match_plain_values() {
    for (std::size_t i = 0; i < lookups_.size(); ++i) {
      const Lookup& wanted = lookups_[i];
      if (wanted.kind == Lookup::Kind::module_key || wanted.kind == Lookup::Kind::container)
        continue;
      if (!is_tensor(*wanted.value)) {
        match_value(names_[i], wanted);
      } else if (wanted.may_grow && !context_.policy.keeps(names_[i])) {
        results_.schedules.check_tensor(names_[i], *wanted.value);
      }
    }
    // Backwards, so that inner containers grow before outer ones.
    for (std::size_t i = lookups_.size(); i-- > 0;) {
      const Lookup& wanted = lookups_[i];
      if (wanted.kind != Lookup::Kind::container) continue;
      if (wanted.value->is<Object>() && wanted.node != nullptr && wanted.node->value->is<Object>())
        replacer_.note_record(names_[i], wanted.value, *wanted.node->value);
      if (wanted.may_grow) {
        growing_.grow(names_[i], *wanted.value, wanted.node);
      } else if (gains_values(*wanted.value)) {
        growing_.gain_values(names_[i], wanted.value->as<Dict>(), wanted.node);
      }
    }
  }

  void note_misfit(const std::string& name, const Value& target, const Node& node,
                   std::string found, std::string advice) {
    matching_.mismatch.misfits.push_back(
        {name, node.name, form_of(target), std::move(found), std::move(advice)});
  }

  void match_tensor(const std::string& name, const Value& target, const Node* node) {
    if (node == nullptr || context_.policy.keeps(name)) {
      matching_.bindings.push_back({name, name, target});
    } else if (is_tensor(*node->value)) {
      matching_.bindings.push_back({name, node->name, target, entry_of(*node->value)});
    } else if (const EntryPtr array = entry_of_pickled_array(*node->value)) {
      matching_.bindings.push_back({name, node->name, target, array});
    } else if (as_per_rank(*node->value) != nullptr) {
      note_misfit(name, target, *node, "PerRank", "mark the target's value PerRank too");
    } else {
      note_misfit(name, target, *node, form_of(*node->value), "");
    }
  }

  void match_value(const std::string& name, const Lookup& wanted) {
    Value& target = *wanted.value;
    Node* node = wanted.node;
    if (context_.policy.keeps(name)) {
      matching_.report.kept.push_back(name);
    } else if (node == nullptr) {
      // Several formats drop an empty dict, and nothing is lost with it.
      if (target.is<Dict>() && target.as<Dict>().empty()) return;
      if (wanted.kind == Lookup::Kind::optional_value) return growing_.note_absent(target);
      note_missing({name, form_of(target)}, matching_, context_.policy);
    } else if (const Dict* by_rank = as_per_rank(*node->value); by_rank && target.is<PerRank>()) {
      match_per_rank(name, target, *node, *by_rank);
    } else if (by_rank != nullptr) {
      note_misfit(name, target, *node, "PerRank", "mark the target's value PerRank too");
    } else if (target.is<PerRank>()) {
      note_misfit(name, target, *node, form_of(*node->value), "");
    } else {
      if (wanted.may_grow) growing_.compare(name, target, *node);
      replacer_.replace(name, target, node->name, *node->value);
    }
  }

  void match_per_rank(const std::string& name, Value& target, const Node& node,
                      const Dict& by_rank) {
    const PerRankFit fit(target.as<PerRank>(), by_rank, context_.rank, context_.world_size);
    const Value* own = by_rank.find(fit.position);
    if (!fit.is_exact) {
      match_other_number(name, target, node.name, by_rank, fit, context_, results_);
    } else if (own == nullptr) {
      note_missing({name, form_of(target)}, matching_, context_.policy);
    } else {
      // This rank's value is matched as a checkpoint of its own, with all the usual checks.
      const Value checkpoint = Dict{{name, *own}};
      TargetMatcher part(context_, checkpoint, results_);
      part.add(name, target.as<PerRank>().value(), true, false);
      part.sorter_.claim_all();
      part.match_all([] {});
    }
  }

  const MatchContext& context_;
  SavedIndex saved_;
  MatchResults& results_;
  Matching& matching_;
  Replacer& replacer_;
  GrowingState growing_{saved_, replacer_, context_, matching_};
  // The saved leaves that hold pickled NumPy arrays. The index has no names below these, so the
  // target's values there must be matched whole.
  std::unordered_set<std::string> leaves_with_arrays_;
  std::vector<std::string> names_;
  std::vector<Lookup> lookups_;
  std::vector<ModuleScope> scopes_;
  LeftoverSorter sorter_{saved_, matching_};
  std::vector<TargetOptimizer> optimizers_;
  std::list<Dict> module_states_;
};

// A scale that the policy keeps is matched but not loaded, so it does not count.
void require_scales(Matching& matching, const MatchContext& context) {
  if (context.catalog.scaled_weights.empty()) return;
  std::vector<NamedEntry> tensors;
  for (const Binding& binding : matching.bindings)
    tensors.push_back({binding.saved_name, binding.entry});
  std::vector<std::string> taken = matching.taken;
  std::erase_if(taken, [&](const std::string& name) { return context.policy.keeps(name); });
  std::string complaint = find_cast_without_scales(context.catalog, tensors, taken);
  if (!complaint.empty()) matching.mismatch.other.push_back(std::move(complaint));
}

}  // namespace

Matching match_target(const Target& target, const MatchContext& context) {
  MatchResults results(context);
  TargetMatcher(context, context.catalog.root, results).run(target);
  results.replacer.finish();
  check_bindings(results.matching, context);
  require_scales(results.matching, context);
  return std::move(results.matching);
}

}  // namespace shardwright
