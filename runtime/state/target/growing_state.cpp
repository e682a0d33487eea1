#include "runtime/state/target/growing_state.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::string_view kDigits = "0123456789";

// What "dp_rank_0" and "dp_rank_17" have in common, or nothing for a key without a number.
std::optional<std::string> numbering_of(const Value& key) {
  std::string text = key_name(key);
  const auto is_digit = [](char c) { return kDigits.find(c) != kDigits.npos; };
  return std::erase_if(text, is_digit) > 0 ? std::optional(text) : std::nullopt;
}

// Whether a key with a number in it seems to be a rank's, such as "dp_rank_3".
bool names_a_rank(const std::string& key, const MatchContext& context) {
  const std::size_t first = key.find_first_of(kDigits);
  const std::string number = key.substr(first, key.find_first_not_of(kDigits, first) - first);
  return key.find("rank") != key.npos ||
         (context.world_size > 1 && number == std::to_string(context.rank));
}

// How one container is to change, once the load has succeeded.
struct Growth {
  std::vector<std::string> saved_order;
  std::unordered_set<std::string> lacking;
  Dict gained;
};

void apply_growth(Growth& growth, Value& container) {
  if (std::vector<Value>* items = sequence_in(container)) {
    while (!items->empty() && growth.lacking.contains(std::to_string(items->size() - 1)))
      items->pop_back();
    for (DictItem& item : growth.gained) items->push_back(std::move(item.value));
    return;
  }
  Dict& dict = container.is<Dict>() ? container.as<Dict>() : container.as<Object>().parts;
  std::unordered_map<std::string, DictItem*> by_name;
  for (Dict* source : {&dict, &growth.gained}) {
    for (DictItem& item : *source) by_name.emplace(key_name(item.key), &item);
  }
  Dict grown;
  grown.set_kind(dict.kind());
  grown.attributes() = dict.attributes();
  const auto move_over = [&](const std::string& key) {
    const auto found = by_name.extract(key);
    if (found && !growth.lacking.contains(key))
      grown[found.mapped()->key] = std::move(found.mapped()->value);
  };
  for (const std::string& key : growth.saved_order) move_over(key);
  for (const DictItem& item : dict) move_over(key_name(item.key));
  dict = std::move(grown);
}

}  // namespace

void GrowingState::grow(const std::string& name, Value& container, SavedIndex::Node* saved) {
  // A flat file has the items, but no container to say what else belongs to them.
  const bool is_found = saved != nullptr && (!saved->is_leaf || saved->value->is<Dict>());
  const auto growth = std::make_shared<Growth>();
  std::unordered_set<std::string> declared;
  std::vector<Value> lacking;
  for_each_child(std::as_const(container), [&](const Value& key, const Value& child) {
    declared.insert(key_name(key));
    if (!absent_.contains(&child)) return;
    if (!is_found)
      return note_missing({child_name(name, key), form_of(child)}, matching_, context_.policy);
    lacking.push_back(key);
    growth->lacking.insert(key_name(key));
  });
  if (!is_found) return;
  saved->is_taken = true;

  // A model that lacks a saved layer has not grown: it is another model.
  const bool takes_tensors =
      !container.is<Dict>() || !looks_like_module_state(container.as<Dict>());
  const bool is_sequence = sequence_in(container) != nullptr;
  Children gained;
  for (const SavedIndex::Child& child : saved_.children(*saved)) {
    const std::string& key = growth->saved_order.emplace_back(key_name(child.key));
    if (declared.contains(key) || (!takes_tensors && contains_tensor(*child.node->value)) ||
        (is_sequence && key != std::to_string(declared.size() + gained.size())) ||
        std::ranges::any_of(saved_.subtree(*child.node), &SavedIndex::Node::is_taken)) {
      continue;
    }
    saved_.take(*child.node);
    replacer_.replace(child_name(name, child.key), growth->gained[child.key], child.node->name,
                      *child.node->value);
    gained.push_back(child);
  }
  if (container.is<Dict>()) report(name, container, lacking, gained);
  matching_.finishers.emplace_back([growth, &container] { apply_growth(*growth, container); });
}

void GrowingState::gain_values(const std::string& name, Dict& dict, SavedIndex::Node* saved) {
  if (saved == nullptr || !saved->value->is<Dict>() || looks_like_module_state(dict)) return;
  const auto gained = std::make_shared<Dict>();
  for (const SavedIndex::Child& child : saved_.children(*saved)) {
    const std::span<SavedIndex::Node> nodes = saved_.subtree(*child.node);
    // A dotted key is the flattened name of something deeper.
    if (dict.contains(child.key) || key_name(child.key).find('.') != std::string::npos ||
        contains_tensor(*child.node->value) ||
        std::ranges::any_of(nodes, &SavedIndex::Node::is_taken)) {
      continue;
    }
    // A foreign object would be refused unless its class is allowed, so the policy may skip it.
    if (child.node->value->is<Object>() &&
        context_.policy.if_unexpected(child.node->name) != Severity::error) {
      continue;
    }
    saved_.take(*child.node);
    replacer_.replace(child_name(name, child.key), (*gained)[child.key], child.node->name,
                      *child.node->value);
    for (SavedIndex::Node& node : nodes) node.is_undeclared = true;
  }
  matching_.finishers.emplace_back([gained, &dict] {
    for (DictItem& item : *gained) dict[item.key] = std::move(item.value);
  });
}

void GrowingState::compare(const std::string& name, const Value& declared,
                           SavedIndex::Node& saved) {
  if (!declared.is<Dict>() || declared.as<Dict>().empty()) return;
  // A loader that another library had wrapped saves None in the place of its sampler's position.
  if (saved.value->is<None>()) return report_lacking(name, false);
  if (!saved.value->is<Dict>()) return;
  // Some formats turn a number that is a key into text.
  std::unordered_map<std::string, const Value*> own;
  for (const DictItem& item : declared.as<Dict>()) own.emplace(key_name(item.key), &item.value);
  std::unordered_set<std::string> met;
  Children gained;
  for (const SavedIndex::Child& child : saved_.children(saved)) {
    const auto found = own.find(key_name(child.key));
    if (found == own.end()) {
      gained.push_back(child);
    } else if (met.insert(found->first).second) {
      compare(child_name(name, child.key), *found->second, *child.node);
    }
  }
  std::vector<Value> lacking;
  for (const DictItem& item : declared.as<Dict>()) {
    const bool is_empty = item.value.is<Dict>() && item.value.as<Dict>().empty();
    if (!met.contains(key_name(item.key)) && !is_empty &&
        !context_.policy.keeps(child_name(name, item.key))) {
      lacking.push_back(item.key);
    }
  }
  report(name, declared, lacking, gained);
}

// Data loaders keep each rank's position under a key such as "dp_rank_3". Where such keys differ,
// the state has not grown: it was saved by other ranks.
void GrowingState::report(const std::string& name, const Value& declared,
                          const std::vector<Value>& lacking, const Children& gained) {
  if (lacking.empty() && gained.empty()) return;
  std::unordered_set<std::optional<std::string>> own_numberings;
  for (const DictItem& item : declared.as<Dict>()) own_numberings.insert(numbering_of(item.key));
  std::unordered_set<std::string> shared_numberings;
  for (const SavedIndex::Child& child : gained) {
    const auto numbering = numbering_of(child.key);
    const bool is_alike = numbering && own_numberings.contains(numbering);
    if (is_alike) shared_numberings.insert(*numbering);
    for (SavedIndex::Node& node : saved_.subtree(*child.node)) {
      node.is_undeclared = true;
      node.may_surprise = (is_alike && !numbering->empty()) || is_tensor(*node.value);
    }
  }
  for (const Value& key : lacking) {
    const auto numbering = numbering_of(key);
    report_lacking(child_name(name, key), numbering && shared_numberings.contains(*numbering) &&
                                              names_a_rank(key_name(key), context_));
  }
}

void GrowingState::report_lacking(const std::string& name, bool is_per_rank) {
  if (context_.policy.if_missing(name) == Severity::error && is_per_rank &&
      !context_.policy.keeps_per_rank()) {
    matching_.mismatch.other.push_back(fmt::format(
        "{} is not in the checkpoint, which other ranks saved; name it under `keep`, or "
        "set `per_rank: keep`, to go on without it",
        quote(name)));
  } else {
    matching_.report.missing.push_back(name);
  }
}

}  // namespace shardwright
