#include "runtime/names/pairing/pairing.h"

#include <algorithm>

#include "shard/tree.h"

namespace shardwright {
namespace {

OptimizerInFile::Nodes leaves_below(const std::string& name, SavedIndex& saved) {
  OptimizerInFile::Nodes leaves;
  for (SavedIndex::Node& node : saved.nodes()) {
    if (node.is_leaf && is_below(node.name, name)) leaves.push_back(&node);
  }
  return leaves;
}

// In the flat form every parameter has a copy of its group's settings, as in
// "param_groups.fc.weight.lr". The groups were written one after another, so neighbours with equal
// settings are taken for one group. Sets `optimizer.groups`, and returns the settings by parameter.
Dict unflatten_groups(const std::string& prefix, OptimizerInFile& optimizer) {
  Dict settings;
  for (const SavedIndex::Node* leaf : optimizer.group_nodes) {
    const std::string_view path = relative_name(leaf->name, prefix);
    Value& own = settings[std::string(parent_name(path))];
    if (own.is<None>()) own = Dict();
    const Value key = std::string(last_component(path));
    if (!lists_parameters(key)) own.as<Dict>()[key] = *leaf->value;
  }
  List groups;
  const Value* last = nullptr;
  for (const DictItem& item : settings) {
    if (last == nullptr || *last != item.value)
      groups.emplace_back(item.value).as<Dict>()["params"] = List();
    keys_of_group(groups.back()).push_back(item.key);
    last = &item.value;
  }
  optimizer.groups = std::move(groups);
  return settings;
}

// Nests keys such as "state.fc.weight.exp_avg". A parameter's state may be a dict of dicts, so the
// parameter is the longest prefix that `parameters` has, or else all but the last component.
void unflatten_state(const std::string& prefix, const OptimizerInFile::Nodes& leaves,
                     const Dict& parameters, OptimizerInFile& optimizer) {
  const auto state = std::make_shared<Dict>();
  optimizer.state = state;
  for (SavedIndex::Node* leaf : leaves) {
    const std::string_view path = relative_name(leaf->name, prefix);
    std::string parameter(parent_name(path));
    while (!parameter.empty() && !parameters.contains(parameter))
      parameter.resize(parent_name(parameter).size());
    if (parameter.empty()) parameter = parent_name(path);
    optimizer.state_nodes[parameter].push_back(leaf);
    Value* place = &(*state)[parameter];
    for (const std::string_view key : components_of(relative_name(path, parameter))) {
      if (!place->is<Dict>()) *place = Dict();
      place = &place->as<Dict>()[std::string(key)];
    }
    *place = *leaf->value;
  }
}

std::string order_of(const Value& optimizer) {
  const auto* dict = optimizer.get_if<Dict>();
  const Value* order =
      dict != nullptr ? dict->attributes().find(kParameterOrderAttribute) : nullptr;
  return order != nullptr ? key_name(*order) : "";
}

// Makes up groups for a state that was saved without any. State that is keyed by name gets one.
// State that is keyed by position can only be assumed to have had the target's.
List groups_for(const Dict& state, const Value& own_groups) {
  List keys;
  for (const DictItem& item : state) keys.emplace_back(key_name(item.key));
  if (!is_number(keys[0].as<std::string>())) return List{Dict{{"params", keys}}};
  List groups;
  std::int64_t next = 0;
  for (const Value& group : own_groups.as<List>()) {
    List numbers(keys_of_group(group).size());
    std::ranges::generate(numbers, [&] { return Value(next++); });
    groups.emplace_back(Dict{{"params", numbers}});
  }
  return groups;
}

}  // namespace

std::optional<OptimizerInFile> find_optimizer(const std::string& name, const Value& own_groups,
                                              SavedIndex& saved, const PolicyRules& policy) {
  const std::vector names{join_name(name, "param_groups"), join_name(name, "state")};
  const auto nodes = saved.match(names, policy.matches_wrappers());
  SavedIndex::Node* groups = nodes[0];
  SavedIndex::Node* state = nodes[1];
  if (state != nullptr && !state->value->is<Dict>()) return std::nullopt;

  OptimizerInFile optimizer{.name = name};
  std::optional<Parameters> parameters;
  Dict flat_parameters;
  // Groups are a list in the usual form, and a dict or many dotted keys in the flat one.
  if (groups != nullptr && !groups->value->is<Dict>()) {
    optimizer.name = parent_name(groups->name);
    optimizer.group_nodes = {groups};
    optimizer.order = order_of(*saved.nodes()[groups->parent].value);
    optimizer.groups = *groups->value;
    parameters = parameters_of(optimizer.groups);
    optimizer.has_settings = parameters.has_value();
    if (!optimizer.has_settings && !policy.keeps(names[0])) return std::nullopt;
  } else {
    optimizer.group_nodes = leaves_below(names[0], saved);
    flat_parameters = unflatten_groups(names[0], optimizer);
    optimizer.is_flat = optimizer.has_settings = !flat_parameters.empty();
  }

  if (state != nullptr && state->is_leaf) state->is_taken = true;
  if (state != nullptr && !optimizer.is_flat) {
    optimizer.state = {std::shared_ptr<void>(), &state->value->as<Dict>()};
    optimizer.state_nodes.reserve(optimizer.state->size());
    for (const SavedIndex::Child& child : saved.children(*state))
      optimizer.state_nodes[key_name(child.key)].push_back(child.node);
  } else {
    unflatten_state(names[1], leaves_below(names[1], saved), flat_parameters, optimizer);
  }
  if (!optimizer.has_settings) {
    if (optimizer.state->empty()) return std::nullopt;
    optimizer.groups = groups_for(*optimizer.state, own_groups);
  }
  if (!parameters) parameters = parameters_of(optimizer.groups);
  if (!parameters) return std::nullopt;
  optimizer.parameters = std::move(*parameters);
  return optimizer;
}

}  // namespace shardwright
