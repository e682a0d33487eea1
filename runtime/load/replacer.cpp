#include "runtime/load/replacer.h"

#include <utility>

#include "runtime/load/optimizer_state.h"
#include "runtime/profile/labels.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

Value& Replacer::borrow_state(Stateful& object) {
  const auto state = std::make_shared<Value>(object.state_dict());
  object_finishers_.emplace_front([&object, state] { object.load_state_dict(state->as<Dict>()); });
  return *state;
}

void Replacer::finish() {
  for (auto& finisher : object_finishers_) matching_.finishers.push_back(std::move(finisher));
}

void Replacer::replace(const std::string& name, Value& target, const std::string& saved_name,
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
    const std::string tensor_name = under(name);
    const profile::Labelled labelled({.tensor = tensor_name});
    node = old != old_nodes.end() && is_tensor(*old->second) ? *old->second : allocate(entry);
    matching_.bindings.push_back({tensor_name, under(saved_name), node, entry});
    return false;
  });
  for (std::string& change : describe_changed_hyperparameters(name, target, *fresh)) {
    matching_.report.warnings.push_back(std::move(change));
  }
  matching_.finishers.emplace_back([&target, fresh] { target = std::move(*fresh); });
}

// `keep` also holds for a key that the checkpoint lacks.
void Replacer::restore_kept_keys(const std::string& name, const Value& old, Value& saved) const {
  if (!old.is<Dict>() || !saved.is<Dict>()) return;
  for (const DictItem& item : old.as<Dict>()) {
    if (context_.policy.keeps(child_name(name, item.key))) {
      saved.as<Dict>()[item.key] = item.value;
    }
  }
}

const Value& Replacer::allocate(const EntryPtr& entry) {
  Value& tensor = allocated_[entry];
  if (tensor.is<None>()) {
    // A defective entry is refused by name later, whatever size it claims.
    tensor = entry->defect().empty()
                 ? context_.allocator->allocate(entry->shape, entry->dtype, nullptr)
                 : Tensor();
    tensor.as<Tensor>().set_role(entry->role);
  }
  return tensor;
}

}  // namespace shardwright
