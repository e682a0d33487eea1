#include "runtime/state/target/replacer.h"

#include <algorithm>
#include <set>
#include <utility>

#include "formats/common/annex/kind_marks.h"
#include "runtime/names/optimizer/optimizer.h"
#include "runtime/state/target/pickled_arrays.h"
#include "runtime/state/target/subclass_fit.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/labels.h"
#include "shard/subclasses.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

Value without_tensors(Value value) {
  walk(value, [](const std::string&, Value& node) {
    if (is_tensor(node)) node = "a tensor";
    return true;
  });
  return value;
}

}  // namespace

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
  if (replace_items(name, target, saved_name, saved)) return;
  // The two values are compared by their paths below `name`. The second walk crosses off the
  // target's tensors that it meets.
  std::unordered_map<std::string, const Value*> old_nodes;
  std::set<std::string> unmet_tensors;
  walk(std::as_const(target), [&](const std::string& path, const Value& node) {
    if (node.is<StatefulPtr>() || node.is<PerRank>()) {
      fail<UsageError>("{}: a PerRank value cannot hold a {}", quote(name), node.type_name());
    }
    old_nodes.emplace(is_tensor(target) ? "" : path, &node);
    if (is_tensor(node) && !is_tensor(target)) unmet_tensors.insert(path);
    return true;
  });

  const auto fresh = std::make_shared<Value>(saved);
  // The path of the latest foreign object. Those inside it are built with it, and need no note.
  std::optional<std::string> record_path;
  walk(*fresh, [&](const std::string& walked, Value& node) {
    const std::string path = is_tensor(saved) ? "" : walked;
    const auto under = [&](const std::string& top) {
      return path.empty() ? top : join_name(top, path);
    };
    const auto old = old_nodes.find(path);
    const Value* own = old != old_nodes.end() ? old->second : nullptr;
    if (own != nullptr) unmet_tensors.erase(path);
    if (own != nullptr && context_.policy.keeps(under(name))) {
      matching_.report.kept.push_back(under(name));
      node = *own;
      std::erase_if(unmet_tensors, [&](const std::string& one) { return is_under(one, path); });
      return false;
    }
    if (own != nullptr && !fit_subclass(under(name), *own, node)) {
      std::erase_if(unmet_tensors, [&](const std::string& one) { return is_under(one, path); });
      return false;
    }
    if (own != nullptr && is_tensor(*own)) {
      if (EntryPtr array = entry_of_pickled_array(node)) node = StoredTensor(std::move(array));
    } else if (!kinds_.empty()) {
      if (const auto kind = kinds_.find(under(saved_name)); kind != kinds_.end())
        matching_.new_records.emplace_back(under(name), kind->second);
    }
    if (node.is<List>() || node.is<Tuple>() || node.is<Dict>())
      schedules_.follow(under(name), own, node);
    if (own != nullptr) restore_kept_keys(under(name), *own, node);
    if (node.is<Object>() && !name.empty() && !(record_path && is_under(path, *record_path))) {
      record_path = path;
      note_record(under(name), own, node);
    }
    if (!is_tensor(node)) return true;
    const EntryPtr entry = entry_of(node);
    const std::string tensor_name = under(name);
    const profile::Labelled labelled({.tensor = tensor_name});
    node = own != nullptr && is_tensor(*own) ? *own : allocate(entry);
    matching_.bindings.push_back({tensor_name, under(saved_name), node, entry});
    return false;
  });
  for (const std::string& path : unmet_tensors) {
    if (!context_.policy.may_resize(name))
      note_missing({join_name(name, path), form_of(*old_nodes.at(path))}, matching_,
                   context_.policy);
  }
  for (std::string& change :
       describe_changed_hyperparameters(name, target, *fresh, schedules_, context_.policy)) {
    matching_.report.warnings.push_back(std::move(change));
  }
  matching_.finishers.emplace_back([&target, fresh] { target = std::move(*fresh); });
}

// Notes a misfit, and returns false, if either value is a tensor subclass or the text of one, and
// the other is not the same. Where a subclass is stored shard by shard, this also takes the other
// ranks' shards out of `saved`.
bool Replacer::fit_subclass(const std::string& name, const Value& own, Value& saved) {
  const auto fits = [&](const std::string& tensor, std::string_view wanted,
                        std::string_view found) {
    std::string misfit = find_subclass_misfit(tensor, wanted, found);
    if (misfit.empty()) return true;
    matching_.mismatch.other.push_back(std::move(misfit));
    return false;
  };
  if (own.is<std::string>() && last_component(name) == kSubclassKey) {
    const auto* text = saved.get_if<std::string>();
    return fits(std::string(parent_name(name)), own.as<std::string>(),
                text != nullptr ? *text : form_of(saved));
  }
  const std::string* wanted = subclass_of(own);
  const std::string* found = subclass_of(saved);
  if (wanted == nullptr)
    return found == nullptr || !is_tensor(own) || fits(name, kPlainTensor, *found);
  if (found == nullptr)
    return fits(name, *wanted, is_tensor(saved) ? kPlainTensor : form_of(saved));
  if (!context_.policy.keeps(join_name(name, kSubclassKey)) && !fits(name, *wanted, *found))
    return false;
  Dict parts;
  for (const DictItem& item : saved.as<Dict>()) {
    if (own.as<Dict>().contains(item.key)) parts[item.key] = item.value;
  }
  saved = std::move(parts);
  return true;
}

// The short way for what an optimizer has for each of its parameters: two dicts with the same keys
// in the same order, that hold only tensors and numbers. The target's dict can then stay. Returns
// false, having done nothing, for any other values.
bool Replacer::replace_items(const std::string& name, Value& target, const std::string& saved_name,
                             const Value& saved) {
  auto* own = target.get_if<Dict>();
  const auto* stored = saved.get_if<Dict>();
  if (own == nullptr || stored == nullptr || own->kind() != stored->kind() ||
      !std::as_const(*own).attributes().empty() || !stored->attributes().empty() ||
      !kinds_.empty() || context_.policy.keeps(name) || is_setting_by_group(last_component(name)) ||
      is_hyperparameter(name) || is_groups_key(last_component(parent_name(name)))) {
    return false;
  }
  const auto is_scalar = [](const Value& value) {
    return value.is<std::int64_t>() || value.is<double>();
  };
  const auto are_alike = [&](const DictItem& a, const DictItem& b) {
    const auto* key = a.key.get_if<std::string>();
    return key != nullptr && !key->empty() && !is_number(*key) && key->find('.') == key->npos &&
           a.key == b.key &&
           (is_tensor(a.value) ? is_tensor(b.value) : is_scalar(a.value) && is_scalar(b.value)) &&
           !(context_.policy.keeps_anything() && context_.policy.keeps(join_name(name, *key)));
  };
  if (!std::ranges::equal(*own, *stored, are_alike)) return false;

  auto source = stored->begin();
  for (DictItem& item : *own) {
    const Value& value = (source++)->value;
    if (is_tensor(value)) {
      matching_.bindings.push_back({child_name(name, item.key), child_name(saved_name, item.key),
                                    item.value, entry_of(value)});
    } else if (value != item.value) {
      matching_.finishers.emplace_back([&place = item.value, value] { place = value; });
    }
  }
  return true;
}

void Replacer::note_record(const std::string& name, const Value* own, const Value& saved) {
  if (own == nullptr || without_tensors(*own) != without_tensors(saved))
    matching_.new_records.emplace_back(name, saved);
}

// Collects the marks by which Python knows that, say, a tensor was a NumPy array.
void Replacer::find_kinds(const std::string& name, const Value& saved) {
  const auto* dict = saved.get_if<Dict>();
  if (dict == nullptr) return;
  for (const DictItem& attribute : dict->attributes()) {
    if (!is_kind_mark(attribute)) continue;
    const auto& mark = attribute.key.as<Tuple>();
    std::string marked = name;
    for (std::size_t i = 2; i < mark.size(); ++i) marked = child_name(marked, mark[i]);
    kinds_.emplace(std::move(marked), mark[1]);
  }
  for (const DictItem& item : *dict) {
    if (item.value.is<Dict>()) find_kinds(child_name(name, item.key), item.value);
  }
}

void Replacer::note_kinds_under(const std::string& name, const std::string& saved_name) {
  for (auto kind = kinds_.lower_bound(saved_name);
       kind != kinds_.end() && kind->first.starts_with(saved_name); ++kind) {
    if (is_under(kind->first, saved_name))
      matching_.new_records.emplace_back(name + kind->first.substr(saved_name.size()),
                                         kind->second);
  }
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

// Tied names get the same tensor.
const Value& Replacer::allocate(const EntryPtr& entry) {
  Value& tensor = allocated_[entry];
  if (tensor.is<None>()) {
    tensor = context_.allocator->allocate_for(*entry, nullptr);
    tensor.as<Tensor>().set_role(entry->role);
  }
  return tensor;
}

}  // namespace shardwright
