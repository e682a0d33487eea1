#include <algorithm>
#include <memory_resource>
#include <unordered_set>
#include <utility>

#include "runtime/load/growing_state.h"
#include "runtime/load/match_module.h"
#include "runtime/load/match_optimizer.h"
#include "runtime/load/target_attributes.h"
#include "runtime/match/components.h"
#include "runtime/match/wrappers.h"
#include "runtime/policy/scaled_weights.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"
#include "shard/twin_names.h"

namespace shardwright {
namespace {

using Node = SavedIndex::Node;

// Whether a value holds something that is loaded in place, and so cannot be replaced as a whole.
bool has_live_parts(const Value& value) {
  bool found = is_tensor(value) || value.is<StatefulPtr>() || value.is<PerRank>();
  for_each_child(value,
                 [&](const Value&, const Value& child) { found = found || has_live_parts(child); });
  return found;
}

bool holds_stateful(const Value& value) {
  bool found = value.is<StatefulPtr>() || value.is<PerRank>();
  for_each_child(value,
                 [&](const Value&, const Value& child) { found = found || holds_stateful(child); });
  return found;
}

// Whatever lies in a growing state may grow too, except the state of a module or an optimizer.
bool may_grow(const Value& value, bool parent_may_grow) {
  const auto* dict = value.get_if<Dict>();
  if (dict == nullptr) return parent_may_grow;
  return dict->attributes().contains(attribute::kMayGrow) ||
         (parent_may_grow && !dict->attributes().contains("_metadata") && !is_optimizer(*dict));
}

const Dict* as_per_rank(const Value& value) {
  const auto* dict = value.get_if<Dict>();
  return dict != nullptr && dict->kind() == Dict::Kind::per_rank ? dict : nullptr;
}

// What the matchers of one load all add to.
struct Results {
  explicit Results(const MatchContext& context) : replacer(context, matching, schedules) {}

  Matching matching;
  Schedules schedules{matching.mismatch};
  Replacer replacer;
};

class TargetMatcher {
 public:
  TargetMatcher(const MatchContext& context, const Value& saved, Results& results)
      : context_(context),
        saved_(saved),
        results_(results),
        matching_(results.matching),
        replacer_(results.replacer) {}

  void run(const Target& target) {
    if (target.whole != nullptr) {
      Node& root = saved_.nodes().front();
      saved_.take(root);
      replacer_.replace(root.name, *target.whole, root.name, *root.value);
    } else if (target.object != nullptr) {
      add_object("", *target.object);
      subtrees_.emplace_back();
    } else {
      results_.schedules.note_state("", *target.state);
      add_items("", *target.state, false);
      find_subtrees(*target.state);
    }
    match_all([&] {
      if (target.whole == nullptr && matching_.mismatch.empty())
        target.allocator->check(matching_.new_records, matching_.report.kept);
    });
  }

 private:
  // A name to look for.
  struct Want {
    enum class Kind : char {
      value,
      // A plain value in a growing container, which the checkpoint need not have.
      optional_value,
      // A growing container, whose items are wanted one by one.
      container,
      module_key,
    };
    Kind kind = Kind::value;
    Value* value = nullptr;
    bool may_grow = false;
    std::size_t scope = 0;
    std::string key;
    Node* node = nullptr;
  };

  struct ListingOptimizer {
    std::string name;
    Dict* dict = nullptr;
    OptimizerInFile in_file;
  };

  // A module's own code may have its tensors filled at once, so modules come last, when all else is
  // known to fit. But where a key of theirs is not in the checkpoint, a hook may rename a
  // parameter, which the optimizers must know first.
  void match_all(const std::function<void()>& check_values) {
    find_optimizers();
    match_names();
    const bool may_rename =
        !optimizers_.empty() && std::ranges::any_of(wants_, [](const Want& one) {
          return one.kind == Want::Kind::module_key && one.node == nullptr;
        });
    if (may_rename) match_modules(false);
    match_optimizers();
    match_plain_values();
    check_values();
    if (!may_rename) match_modules(!optimizers_.empty());
    warn_of_positions();
    sort_leaves();
  }

  void want(std::string name, Want wanted) {
    names_.push_back(std::move(name));
    wants_.push_back(std::move(wanted));
  }

  void add_items(const std::string& name, Dict& dict, bool grows) {
    const bool is_one = is_optimizer(dict);
    if (is_one && dict.at("state").is<Dict>() && parameters_of(dict.at("param_groups"))) {
      optimizers_.push_back({name, &dict});
    } else if (is_one) {
      add_by_names(name, dict);
    }
    for (DictItem& item : dict) {
      if (is_one && (item.key == Value("state") || item.key == Value("param_groups"))) continue;
      add(child_name(name, item.key), item.value, grows);
    }
  }

  // For an optimizer that does not list its parameters, in the target or in the checkpoint.
  void add_by_names(const std::string& name, Dict& optimizer) {
    optimizer_states_.push_back(bare_path(join_name(name, "state")));
    for (const char* key : {"state", "param_groups"})
      add(join_name(name, key), optimizer.at(key), false);
  }

  void add_object(const std::string& name, Stateful& object) {
    const auto want_key = [&](const std::string& key, Value* value) {
      want(join_name(name, key), {Want::Kind::module_key, value, false, scopes_.size(), key});
    };
    if (auto* module = dynamic_cast<Module*>(&object)) {
      for (DictItem& item : module_states_.emplace_back(module->state_dict()))
        want_key(key_name(item.key), &item.value);
      scopes_.push_back({name, module});
    } else if (auto* hosted = dynamic_cast<HostedModule*>(&object)) {
      for (const std::string& key : hosted->keys()) want_key(key, nullptr);
      scopes_.push_back({name, nullptr, hosted});
    } else {
      add_items(name, replacer_.borrow_state(object).as<Dict>(), false);
    }
  }

  bool is_matched_whole(const std::string& name, const Value& value, bool grows) const {
    if (is_tensor(value) || value.is<PerRank>() || context_.policy.keeps(name)) return true;
    if (const auto* dict = value.get_if<Dict>())
      return dict->empty() || (!has_live_parts(value) && (grows || twin_name(*dict)));
    // A scheduler's rates may be tensors, and must still follow their groups.
    const bool is_rearranged =
        is_setting_by_group(last_component(name)) || (grows && context_.policy.may_resize(name));
    return !has_live_parts(value) || (is_rearranged && !holds_stateful(value));
  }

  void add(const std::string& name, Value& value, bool parent_grows, bool is_optional = true) {
    auto* dict = value.get_if<Dict>();
    const bool grows = may_grow(value, parent_grows);
    if (dict != nullptr) results_.schedules.note_state(name, *dict);
    if (is_matched_whole(name, value, grows)) {
      is_optional = is_optional && parent_grows && !has_live_parts(value);
      return want(name,
                  {is_optional ? Want::Kind::optional_value : Want::Kind::value, &value, grows});
    }
    if (const auto* object = value.get_if<StatefulPtr>()) {
      if (!*object) fail<UsageError>("{} is a null pointer", quote(name));
      return add_object(name, **object);
    }
    if (grows || value.is<Object>()) want(name, {Want::Kind::container, &value, grows});
    if (dict != nullptr) return add_items(name, *dict, grows);
    for_each_child(
        value, [&](const Value& key, Value& child) { add(child_name(name, key), child, grows); });
  }

  // A flat dict of tensors answers for the whole checkpoint; a dict of modules and the like only
  // for what lies under its keys.
  void find_subtrees(const Dict& state) {
    bool has_tensor = false;
    bool has_subtree = false;
    for (const DictItem& item : state) {
      has_tensor = has_tensor || is_tensor(item.value);
      has_subtree = has_subtree || (!is_tensor(item.value) && has_live_parts(item.value));
    }
    if (has_tensor && !has_subtree) {
      subtrees_.emplace_back();
      return;
    }
    for (const DictItem& item : state) {
      // A key such as "module" names a subtree where the checkpoint has it too.
      const std::string key = key_name(item.key);
      const auto is_under_key = [&](const Node& node) { return is_under(node.name, key); };
      const std::string bare = bare_path(key);
      subtrees_.push_back(bare.empty() && std::ranges::any_of(saved_.nodes(), is_under_key) ? key
                                                                                            : bare);
    }
  }

  void find_optimizers() {
    for (ListingOptimizer& optimizer : std::exchange(optimizers_, {})) {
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
    std::pmr::monotonic_buffer_resource arena;
    std::pmr::unordered_set<std::string_view> seen(names_.size(), &arena);
    for (const std::string& name : names_) {
      if (!seen.insert(name).second)
        fail<UsageError>("the target has the name {} twice", quote(name));
    }
    const std::vector<Node*> nodes = saved_.match(names_, context_.policy.matches_wrappers());
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      Want& wanted = wants_[i];
      wanted.node = nodes[i];
      if (wanted.kind == Want::Kind::container) continue;
      if (nodes[i] != nullptr) {
        saved_.take(*nodes[i]);
        if (nodes[i]->is_ambiguous) {
          matching_.mismatch.other.push_back(
              fmt::format("two paths in the checkpoint have the name {}", quote(nodes[i]->name)));
        }
      }
      if (wanted.kind == Want::Kind::module_key) {
        scopes_[wanted.scope].keys.emplace_back(wanted.key, nodes[i]);
      } else if (is_tensor(*wanted.value)) {
        match_tensor(names_[i], *wanted.value, nodes[i]);
      }
    }
  }

  void match_modules(bool are_optimizers_matched) {
    std::unordered_map<std::string, const Node*> sources;
    for (const ModuleScope& scope : scopes_) {
      for (Renamed& renamed : match_module(scope, saved_, context_, matching_))
        sources.emplace(std::move(renamed.name), renamed.saved);
    }
    for (std::size_t i = 0; i < wants_.size() && !sources.empty(); ++i) {
      const auto source = sources.find(names_[i]);
      if (source == sources.end() || source->second == wants_[i].node) continue;
      wants_[i].node = &saved_.nodes()[source->second - saved_.nodes().data()];
      if (are_optimizers_matched && is_optimized(names_[i])) {
        matching_.mismatch.other.push_back(fmt::format(
            "a hook loads {} from {}, though the checkpoint has both, and optimizer state cannot "
            "follow that; rename them with a rule instead",
            quote(names_[i]), quote(source->second->name)));
      }
    }
  }

  bool is_optimized(const std::string& name) const {
    const std::string bare = without_wrappers(name);
    return std::ranges::any_of(optimizers_, [&](const ListingOptimizer& optimizer) {
      return std::ranges::any_of(optimizer.in_file.state_nodes, [&](const auto& item) {
        return ends_in(bare, without_wrappers(item.first));
      });
    });
  }

  void match_optimizers() {
    if (optimizers_.empty() && optimizer_states_.empty()) return;
    std::vector<ModelTensor> tensors;
    for (std::size_t i = 0; i < wants_.size(); ++i) {
      const Want& wanted = wants_[i];
      if (wanted.value == nullptr || is_tensor(*wanted.value)) {
        tensors.push_back({names_[i], wanted.value, wanted.node});
      } else if (wanted.kind != Want::Kind::container) {
        results_.schedules.note_rates(names_[i], *wanted.value);
      }
    }
    const OptimizerMatching how{ModelEvidence{tensors, saved_, context_}, replacer_,
                                results_.schedules, matching_};
    for (ListingOptimizer& optimizer : optimizers_)
      match_optimizer(optimizer.name, *optimizer.dict, optimizer.in_file, how);
  }

  void match_plain_values() {
    for (std::size_t i = 0; i < wants_.size(); ++i) {
      const Want& wanted = wants_[i];
      if (wanted.kind == Want::Kind::module_key || wanted.kind == Want::Kind::container) continue;
      if (!is_tensor(*wanted.value)) {
        match_value(names_[i], wanted);
      } else if (wanted.may_grow && !context_.policy.keeps(names_[i])) {
        results_.schedules.check_tensor(names_[i], *wanted.value);
      }
    }
    for (std::size_t i = wants_.size(); i-- > 0;) {
      const Want& wanted = wants_[i];
      if (wanted.kind != Want::Kind::container) continue;
      if (wanted.value->is<Object>() && wanted.node != nullptr && wanted.node->value->is<Object>())
        replacer_.note_record(names_[i], wanted.value, *wanted.node->value);
      if (wanted.may_grow) growing_.grow(names_[i], *wanted.value, wanted.node);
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
    } else if (as_per_rank(*node->value) != nullptr) {
      note_misfit(name, target, *node, "PerRank", "mark the target's value PerRank too");
    } else {
      note_misfit(name, target, *node, form_of(*node->value), "");
    }
  }

  void match_value(const std::string& name, const Want& wanted) {
    Value& target = *wanted.value;
    Node* node = wanted.node;
    if (context_.policy.keeps(name)) {
      matching_.report.kept.push_back(name);
    } else if (node == nullptr) {
      // Several formats drop an empty dict, and nothing is lost with it.
      if (target.is<Dict>() && target.as<Dict>().empty()) return;
      if (wanted.kind == Want::Kind::optional_value) return growing_.note_absent(target);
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
    const Value* saved_size = by_rank.attributes().find("world_size");
    const Value* own = by_rank.find(context_.rank);
    const bool is_same_size = saved_size != nullptr && *saved_size == Value(context_.world_size);
    if (!is_same_size && context_.policy.keeps_per_rank()) {
      matching_.report.kept.push_back(name);
      matching_.report.warnings.push_back(fmt::format(
          "{} was saved by another number of ranks, and each rank keeps its own", printable(name)));
    } else if (!is_same_size) {
      note_misfit(
          name, target, node,
          fmt::format("PerRank of {} ranks", saved_size != nullptr ? repr(*saved_size) : "?"),
          fmt::format("this job has {}; name it under `keep`, or set `per_rank: keep`, to go "
                      "on without it",
                      context_.world_size));
    } else if (own == nullptr) {
      note_missing({name, form_of(target)}, matching_, context_.policy);
    } else {
      // This rank's value is matched as a checkpoint of its own, with all the usual checks.
      const Value checkpoint = Dict{{name, *own}};
      TargetMatcher part(context_, checkpoint, results_);
      part.add(name, target.as<PerRank>().value(), true, false);
      part.subtrees_.emplace_back();
      part.match_all([] {});
    }
  }

  // The parameter that a leaf of an optimizer's state belongs to, with that state's path.
  std::optional<std::string> optimized_parameter(const std::string& bare) const {
    std::string owner(parent_name(bare));
    for (const std::string& state : optimizer_states_) {
      if (owner != state && is_under(owner, state)) return owner;
    }
    return std::nullopt;
  }

  // Whether the target optimizer has no state at all for the leaf's parameter, as when it has been
  // frozen since. Under positions that would shift the parameters after it, and stays an error.
  bool is_of_frozen_parameter(const std::string& bare,
                              const std::unordered_set<std::string>& optimized) const {
    const auto parameter = optimized_parameter(bare);
    return parameter && !optimized.empty() && !optimized.contains(*parameter) &&
           !is_number(last_component(*parameter));
  }

  void warn_of_positions() {
    if (optimizer_states_.empty()) return;
    for (const Node& node : saved_.nodes()) {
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

  // Uses up the names of the index.
  void sort_leaves() {
    std::unordered_set<std::string> optimized;
    if (!optimizer_states_.empty()) {
      for (const std::string& name : names_) {
        if (auto owner = optimized_parameter(without_wrappers(name))) optimized.insert(*owner);
      }
    }
    for (Node& node : saved_.nodes()) {
      if (!node.is_leaf) continue;
      if (node.undeclared) {
        matching_.leftovers.push_back(
            {DescribedName{node.name, form_of(*node.value)}, *node.undeclared});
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

  const MatchContext& context_;
  SavedIndex saved_;
  Results& results_;
  Matching& matching_;
  Replacer& replacer_;
  GrowingState growing_{saved_, replacer_, context_, matching_};
  std::vector<std::string> names_;
  std::vector<Want> wants_;
  std::vector<ModuleScope> scopes_;
  std::vector<std::string> subtrees_;
  std::vector<std::string> optimizer_states_;
  std::vector<ListingOptimizer> optimizers_;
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
  Results results(context);
  TargetMatcher(context, context.catalog.root, results).run(target);
  results.replacer.finish();
  check_bindings(results.matching, context);
  require_scales(results.matching, context);
  return std::move(results.matching);
}

}  // namespace shardwright
