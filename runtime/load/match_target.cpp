#include <algorithm>
#include <memory_resource>
#include <unordered_set>
#include <utility>

#include "runtime/load/match_module.h"
#include "runtime/load/match_optimizer.h"
#include "runtime/match/components.h"
#include "runtime/match/wrappers.h"
#include "runtime/policy/scaled_weights.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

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

bool is_replaced_whole(const Dict& dict) {
  return dict.empty() || dict.attributes().contains(kReplacedWhole);
}

const Dict* as_per_rank(const Value& value) {
  const auto* dict = value.get_if<Dict>();
  return dict != nullptr && dict->kind() == Dict::Kind::per_rank ? dict : nullptr;
}

class TargetMatcher {
 public:
  explicit TargetMatcher(const MatchContext& context)
      : context_(context), saved_(context.catalog.root) {}

  Matching run(const Target& target) {
    if (target.whole != nullptr) {
      Node& root = saved_.nodes().front();
      saved_.take(root);
      replacer_.replace(root.name, *target.whole, root.name, *root.value);
    } else if (target.object != nullptr) {
      add_object("", *target.object);
      subtrees_.emplace_back();
    } else {
      add_items("", *target.state);
      find_subtrees(*target.state);
    }
    for (const auto& [name, optimizer] : std::exchange(listing_optimizers_, {})) {
      if (!match_optimizer(name, *optimizer, tensors_, saved_, replacer_, context_, matching_))
        add_by_names(name, *optimizer);
    }
    match_names();
    for (const ModuleScope& scope : scopes_) match_module(scope, saved_, context_, matching_);
    replacer_.finish();
    check_bindings(matching_, context_);
    warn_of_positions();
    sort_leaves();
    return std::move(matching_);
  }

 private:
  // A name to look for: a value of the target, or else a key of a module.
  struct Want {
    Value* value = nullptr;
    std::size_t scope = 0;
    std::string key;
  };

  void want(std::string name, Want wanted) {
    names_.push_back(std::move(name));
    wants_.push_back(std::move(wanted));
  }

  void add_items(const std::string& name, Dict& dict) {
    const bool is_one = is_optimizer(dict);
    if (is_one && dict.at("state").is<Dict>() && parameters_of(dict.at("param_groups"))) {
      listing_optimizers_.emplace_back(name, &dict);
    } else if (is_one) {
      add_by_names(name, dict);
    }
    for (DictItem& item : dict) {
      if (is_one && (item.key == Value("state") || item.key == Value("param_groups"))) continue;
      add(child_name(name, item.key), item.value);
    }
  }

  // For an optimizer that does not list its parameters, in the target or in the checkpoint.
  void add_by_names(const std::string& name, Dict& optimizer) {
    optimizer_states_.push_back(bare_path(join_name(name, "state")));
    for (const char* key : {"state", "param_groups"}) add(join_name(name, key), optimizer.at(key));
  }

  void add_object(const std::string& name, Stateful& object) {
    if (auto* module = dynamic_cast<Module*>(&object)) {
      for (const DictItem& item : module_states_.emplace_back(module->state_dict())) {
        want(child_name(name, item.key), {nullptr, scopes_.size(), key_name(item.key)});
        if (is_tensor(item.value)) tensors_.emplace_back(names_.back(), &item.value);
      }
      scopes_.push_back({name, module});
    } else if (auto* hosted = dynamic_cast<HostedModule*>(&object)) {
      for (const std::string& key : hosted->keys())
        want(join_name(name, key), {nullptr, scopes_.size(), key});
      scopes_.push_back({name, nullptr, hosted});
    } else {
      add_items(name, replacer_.borrow_state(object).as<Dict>());
    }
  }

  void add(const std::string& name, Value& value) {
    auto* dict = value.get_if<Dict>();
    if (is_tensor(value)) tensors_.emplace_back(name, &value);
    const bool is_whole = is_tensor(value) || value.is<PerRank>() || context_.policy.keeps(name) ||
                          (dict != nullptr ? is_replaced_whole(*dict) : !has_live_parts(value));
    if (is_whole) {
      want(name, {&value});
    } else if (const auto* object = value.get_if<StatefulPtr>()) {
      if (!*object) fail<UsageError>("{} is a null pointer", quote(name));
      add_object(name, **object);
    } else if (dict != nullptr) {
      add_items(name, *dict);
    } else {
      for_each_child(value,
                     [&](const Value& key, Value& child) { add(child_name(name, key), child); });
    }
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

  void match_names() {
    std::pmr::monotonic_buffer_resource arena;
    std::pmr::unordered_set<std::string_view> seen(names_.size(), &arena);
    for (const std::string& name : names_) {
      if (!seen.insert(name).second)
        fail<UsageError>("the target has the name {} twice", quote(name));
    }
    const std::vector<Node*> nodes = saved_.match(names_, context_.policy.matches_wrappers());
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      if (nodes[i] != nullptr) {
        saved_.take(*nodes[i]);
        if (nodes[i]->is_ambiguous) {
          matching_.mismatch.other.push_back(
              fmt::format("two paths in the checkpoint have the name {}", quote(nodes[i]->name)));
        }
      }
      if (wants_[i].value != nullptr) {
        match_value(names_[i], *wants_[i].value, nodes[i]);
      } else {
        scopes_[wants_[i].scope].keys.emplace_back(wants_[i].key, nodes[i]);
      }
    }
  }

  void match_value(const std::string& name, Value& target, const Node* node) {
    const auto misfit = [&](std::string found, std::string advice) {
      matching_.mismatch.misfits.push_back(
          {name, node->name, form_of(target), std::move(found), std::move(advice)});
    };
    const bool is_kept = context_.policy.keeps(name);
    if (is_tensor(target) && (node == nullptr || is_kept)) {
      matching_.bindings.push_back({name, name, target});
    } else if (is_kept) {
      matching_.report.kept.push_back(name);
    } else if (node == nullptr) {
      // Several formats drop an empty dict, and nothing is lost with it.
      if (target.is<Dict>() && target.as<Dict>().empty()) return;
      note_missing({name, form_of(target)}, matching_, context_.policy);
    } else if (const Dict* by_rank = as_per_rank(*node->value)) {
      const Value* saved_size = by_rank->attributes().find("world_size");
      const Value* own = by_rank->find(context_.rank);
      if (!target.is<PerRank>()) {
        misfit("PerRank", "mark the target's value PerRank too");
      } else if (saved_size == nullptr || *saved_size != Value(context_.world_size)) {
        if (context_.policy.keeps_per_rank()) {
          matching_.report.kept.push_back(name);
          matching_.report.warnings.push_back(
              fmt::format("{} was saved by another number of ranks, and each rank keeps its own",
                          printable(name)));
          return;
        }
        misfit(fmt::format("PerRank of {} ranks", saved_size != nullptr ? repr(*saved_size) : "?"),
               fmt::format("this job has {}; name it under `keep`, or set `per_rank: keep`, to go "
                           "on without it",
                           context_.world_size));
      } else if (own == nullptr) {
        note_missing({name, form_of(target)}, matching_, context_.policy);
      } else {
        replacer_.replace(name, target.as<PerRank>().value(), node->name, *own);
      }
    } else if (target.is<PerRank>() || (is_tensor(target) && !is_tensor(*node->value))) {
      misfit(form_of(*node->value), "");
    } else if (is_tensor(target)) {
      matching_.bindings.push_back({name, node->name, target, entry_of(*node->value)});
    } else {
      replacer_.replace(name, target, node->name, *node->value);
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
    return parameter && !optimized.contains(*parameter) && !is_number(last_component(*parameter));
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
      matching_.leftovers.push_back({{node.name, form_of(*node.value)}, is_harmless});
    }
  }

  const MatchContext& context_;
  SavedIndex saved_;
  Matching matching_;
  std::vector<std::string> names_;
  std::vector<Want> wants_;
  std::vector<ModuleScope> scopes_;
  std::vector<std::string> subtrees_;
  std::vector<std::string> optimizer_states_;
  Replacer replacer_{context_, matching_};
  std::vector<std::pair<std::string, Dict*>> listing_optimizers_;
  std::list<Dict> module_states_;
  TargetTensors tensors_;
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
  Matching matching = TargetMatcher(context).run(target);
  require_scales(matching, context);
  return matching;
}

}  // namespace shardwright
