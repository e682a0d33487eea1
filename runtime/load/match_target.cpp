#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "runtime/load/match_module.h"
#include "runtime/load/optimizer_state.h"
#include "runtime/match/components.h"
#include "runtime/match/wrappers.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using Node = SavedIndex::Node;
using StatefulPtr = std::shared_ptr<Stateful>;

// Whether a value holds something that is loaded in place, and so cannot be replaced as a whole.
bool has_live_parts(const Value& value) {
  bool found = is_tensor(value) || value.is<StatefulPtr>() || value.is<PerRank>();
  for_each_child(value,
                 [&](const Value&, const Value& child) { found = found || has_live_parts(child); });
  return found;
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
      replace(root.name, *target.whole, root.name, *root.value);
    } else if (target.object != nullptr) {
      add_object("", *target.object);
      subtrees_.emplace_back();
    } else {
      add_items("", *target.state);
      find_subtrees(*target.state);
    }
    match_names();
    for (const ModuleScope& scope : scopes_) match_module(scope, saved_, context_, matching_);
    for (auto& finisher : object_finishers_) matching_.finishers.push_back(std::move(finisher));
    check_bindings(matching_, context_);
    sort_leaves();
    warn_of_positions();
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
    if (is_optimizer(dict)) optimizer_states_.push_back(bare_path(join_name(name, "state")));
    for (DictItem& item : dict) add(join_name(name, key_name(item.key)), item.value);
  }

  void add_object(const std::string& name, Stateful& object) {
    if (auto* module = dynamic_cast<Module*>(&object)) {
      for (const DictItem& item : module->state_dict()) {
        want(join_name(name, key_name(item.key)), {nullptr, scopes_.size(), key_name(item.key)});
      }
      scopes_.push_back({name, module, {}});
    } else {
      add_items(name, borrow_state(object).as<Dict>());
    }
  }

  // The state of an object, which gets it back at the end, inner objects before outer ones.
  Value& borrow_state(Stateful& object) {
    const auto state = std::make_shared<Value>(object.state_dict());
    object_finishers_.emplace_front(
        [&object, state] { object.load_state_dict(state->as<Dict>()); });
    return *state;
  }

  void add(const std::string& name, Value& value) {
    auto* dict = value.get_if<Dict>();
    const bool is_whole = is_tensor(value) || value.is<PerRank>() || context_.policy.keeps(name) ||
                          (dict != nullptr ? dict->empty() : !has_live_parts(value));
    if (is_whole) {
      want(name, {&value});
    } else if (const auto* object = value.get_if<StatefulPtr>()) {
      if (!*object) fail<UsageError>("{} is a null pointer", quote(name));
      add_object(name, **object);
    } else if (dict != nullptr) {
      add_items(name, *dict);
    } else {
      for_each_child(value, [&](const Value& key, Value& child) {
        add(join_name(name, key_name(key)), child);
      });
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
    std::unordered_set<std::string_view> seen(names_.size());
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
      if (target.is<Dict>()) return;
      note_missing({name, form_of(target)}, matching_, context_.policy);
    } else if (const Dict* by_rank = as_per_rank(*node->value)) {
      const Value* saved_size = by_rank->attributes().find("world_size");
      const Value* own = by_rank->find(context_.rank);
      if (!target.is<PerRank>()) {
        misfit("PerRank", "mark the target's value PerRank too");
      } else if (saved_size == nullptr || *saved_size != Value(context_.world_size)) {
        misfit(fmt::format("PerRank of {} ranks", saved_size != nullptr ? repr(*saved_size) : "?"),
               fmt::format("this job has {}; name it under `keep` to go on without it",
                           context_.world_size));
      } else if (own == nullptr) {
        note_missing({name, form_of(target)}, matching_, context_.policy);
      } else {
        replace(name, target.as<PerRank>().value(), node->name, *own);
      }
    } else if (target.is<PerRank>() || (is_tensor(target) && !is_tensor(*node->value))) {
      misfit(form_of(*node->value), "");
    } else if (is_tensor(target)) {
      matching_.bindings.push_back({name, node->name, target, entry_of(*node->value)});
    } else {
      replace(name, target, node->name, *node->value);
    }
  }

  // The saved structure takes the target's place. Kept values stay, tensors that the target has are
  // filled, and the others get new memory.
  void replace(const std::string& name, Value& target, const std::string& saved_name,
               const Value& saved) {
    if (const auto* object = target.get_if<StatefulPtr>()) {
      if (!saved.is<Dict>()) {
        matching_.mismatch.misfits.push_back({name, saved_name, "dict", form_of(saved), ""});
        return;
      }
      return replace(name, borrow_state(**object), saved_name, saved);
    }
    std::unordered_map<std::string, const Value*> old_nodes;
    walk(std::as_const(target), [&](const std::string& path, const Value& node) {
      if (node.is<StatefulPtr>() || node.is<PerRank>()) {
        fail<UsageError>("{}: a PerRank value cannot hold a {}", quote(name), node.type_name());
      }
      old_nodes.emplace(is_tensor(target) ? "" : path, &node);
      return true;
    });

    const auto fresh = std::make_shared<Value>(saved);
    walk(*fresh, [&](const std::string& walked, Value& node) {
      const std::string path = is_tensor(saved) ? "" : walked;
      const auto under = [&](const std::string& top) {
        return path.empty() ? top : join_name(top, path);
      };
      const auto old = old_nodes.find(path);
      if (old != old_nodes.end() && context_.policy.keeps(under(name))) {
        matching_.report.kept.push_back(under(name));
        node = *old->second;
        return false;
      }
      if (old != old_nodes.end()) restore_kept_keys(under(name), *old->second, node);
      if (!is_tensor(node)) return true;
      const EntryPtr entry = entry_of(node);
      node = old != old_nodes.end() && is_tensor(*old->second) ? *old->second : allocate(entry);
      matching_.bindings.push_back({under(name), under(saved_name), node, entry});
      return false;
    });
    for (std::string& change : describe_changed_hyperparameters(name, target, *fresh)) {
      matching_.report.warnings.push_back(std::move(change));
    }
    matching_.finishers.emplace_back([&target, fresh] { target = std::move(*fresh); });
  }

  // `keep` also holds for a key that the checkpoint lacks.
  void restore_kept_keys(const std::string& name, const Value& old, Value& saved) const {
    if (!old.is<Dict>() || !saved.is<Dict>()) return;
    for (const DictItem& item : old.as<Dict>()) {
      if (context_.policy.keeps(join_name(name, key_name(item.key)))) {
        saved.as<Dict>()[item.key] = item.value;
      }
    }
  }

  const Value& allocate(const EntryPtr& entry) {
    Value& tensor = allocated_[entry];
    if (tensor.is<None>()) {
      // A defective entry is refused by name later, whatever size it claims.
      tensor = entry->defect().empty() ? Tensor::empty(entry->shape, entry->dtype) : Tensor();
      tensor.as<Tensor>().set_role(entry->role);
    }
    return tensor;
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

  void sort_leaves() {
    std::unordered_set<std::string> optimized;
    if (!optimizer_states_.empty()) {
      for (const std::string& name : names_) {
        if (auto owner = optimized_parameter(without_wrappers(name))) optimized.insert(*owner);
      }
    }
    for (const Node& node : saved_.nodes()) {
      if (!node.is_leaf) continue;
      if (node.is_taken) {
        matching_.taken.push_back(node.name);
        continue;
      }
      const std::string bare = without_wrappers(node.name);
      const bool is_ours = std::ranges::any_of(subtrees_, [&](const std::string& top) {
        return is_under(bare, top) || is_under(node.name, top);
      });
      const bool is_harmless =
          !is_ours || !is_tensor(*node.value) || is_of_frozen_parameter(bare, optimized);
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
  std::list<std::function<void()>> object_finishers_;
  std::unordered_map<EntryPtr, Value> allocated_;
};

}  // namespace

Matching match_target(const Target& target, const MatchContext& context) {
  return TargetMatcher(context).run(target);
}

}  // namespace shardwright
