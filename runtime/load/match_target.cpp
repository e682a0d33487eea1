#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "runtime/load/match_module.h"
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
    const auto* dict = value.get_if<Dict>();
    const bool is_whole = is_tensor(value) || value.is<PerRank>() || context_.policy.keeps(name) ||
                          (dict != nullptr ? dict->empty() : !has_live_parts(value));
    if (is_whole) {
      want(name, {&value});
    } else if (const auto* object = value.get_if<StatefulPtr>()) {
      if (!*object) fail<UsageError>("{} is a null pointer", quote(name));
      add_object(name, **object);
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
    for (const DictItem& item : state) subtrees_.push_back(bare_path(key_name(item.key)));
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
      if (!is_tensor(node)) return true;
      const EntryPtr entry = entry_of(node);
      node = old != old_nodes.end() && is_tensor(*old->second) ? *old->second : allocate(entry);
      matching_.bindings.push_back({under(name), under(saved_name), node, entry});
      return false;
    });
    matching_.finishers.emplace_back([&target, fresh] { target = std::move(*fresh); });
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

  void sort_leaves() {
    for (const Node& node : saved_.nodes()) {
      if (!node.is_leaf || node.name.empty()) continue;
      if (node.is_taken) {
        matching_.taken.push_back(node.name);
        continue;
      }
      const std::string bare = without_wrappers(node.name);
      const bool is_ours = std::any_of(subtrees_.begin(), subtrees_.end(),
                                       [&](const std::string& top) { return is_under(bare, top); });
      matching_.leftovers.push_back(
          {{node.name, form_of(*node.value)}, !is_ours || !is_tensor(*node.value)});
    }
  }

  const MatchContext& context_;
  SavedIndex saved_;
  Matching matching_;
  std::vector<std::string> names_;
  std::vector<Want> wants_;
  std::vector<ModuleScope> scopes_;
  std::vector<std::string> subtrees_;
  std::list<std::function<void()>> object_finishers_;
  std::unordered_map<EntryPtr, Value> allocated_;
};

}  // namespace

Matching match_target(const Target& target, const MatchContext& context) {
  return TargetMatcher(context).run(target);
}

}  // namespace shardwright
