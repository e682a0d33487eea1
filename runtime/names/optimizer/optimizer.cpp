#include "runtime/names/optimizer/optimizer.h"

#include <re2/re2.h>

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "shard/hash_index.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

const List* list_in(const Value& group, const char* key) {
  const Value* found = group.is<Dict>() ? group.as<Dict>().find(key) : nullptr;
  return found != nullptr ? found->get_if<List>() : nullptr;
}

bool is_name(const Value& value) { return value.is<std::string>(); }
bool is_list_key(std::string_view key) { return key == "params" || key == "param_names"; }

}  // namespace

bool is_optimizer(const Dict& dict) {
  return dict.contains("state") && dict.contains("param_groups");
}

const Dict* as_optimizer(const Value& value) {
  const auto* dict = value.get_if<Dict>();
  return dict != nullptr && is_optimizer(*dict) ? dict : nullptr;
}

bool is_groups_key(std::string_view key) { return key == "param_groups"; }

bool lists_parameters(const Value& key) {
  return is_name(key) && is_list_key(key.as<std::string>());
}

bool is_moment(std::string_view name) {
  const std::string_view last = last_component(name);
  return last == "exp_avg" || last == "exp_avg_sq" || last == "max_exp_avg_sq" ||
         last == "momentum_buffer";
}

bool is_hyperparameter(std::string_view name) {
  return is_groups_key(last_component(parent_name(parent_name(name)))) &&
         !is_list_key(last_component(name));
}

bool is_optimizer_name(const std::string& name) {
  static const RE2 pattern(
      R"((^|\.)((\w+_)?optim(izers?)?(_\w+)?\.|(max_)?exp_avg(_sq)?$|momentum_buffer$))");
  return RE2::PartialMatch(name, pattern);
}

std::optional<Parameters> parameters_of(const Value& groups) {
  const auto* list = groups.get_if<List>();
  if (list == nullptr || list->empty()) return std::nullopt;
  Parameters parameters;
  // A key is a name, or else a number, which counts as the name that spells it.
  NameIndex keys;
  NameIndex names;
  std::deque<std::string> spelled;
  for (std::size_t group = 0; group < list->size(); ++group) {
    const List* own = list_in((*list)[group], "params");
    const List* labels = list_in((*list)[group], "param_names");
    if (own == nullptr || (labels != nullptr && labels->size() != own->size())) return std::nullopt;
    if (group == 0) parameters.reserve(own->size());
    for (std::size_t i = 0; i < own->size(); ++i) {
      const Value& key = (*own)[i];
      const Value& label = labels != nullptr && !is_name(key) ? (*labels)[i] : key;
      const auto name = is_name(label) ? label.as<std::string>() : std::string_view();
      if (!is_name(key) && !key.is<std::int64_t>()) return std::nullopt;
      if (!keys.add(is_name(key) ? name : spelled.emplace_back(key_name(key))).second ||
          (!name.empty() && !names.add(name).second)) {
        return std::nullopt;
      }
      parameters.push_back({key, std::string(name), group});
    }
  }
  return parameters;
}

bool all_have_names(const Parameters& parameters) {
  return std::ranges::none_of(parameters, &std::string::empty, &GroupedParameter::name);
}

const List& keys_of_group(const Value& group) { return group.as<Dict>().at("params").as<List>(); }
List& keys_of_group(Value& group) { return group.as<Dict>().at("params").as<List>(); }

Dict hyperparameters_of(const Dict& group) {
  Dict settings;
  for (const DictItem& item : group) {
    if (!lists_parameters(item.key)) settings[item.key] = item.value;
  }
  return settings;
}

bool are_named_groups(const Value& groups) {
  const auto is_named = [](const Value& group) {
    const List* keys = list_in(group, "params");
    return keys != nullptr && std::ranges::all_of(*keys, is_name) &&
           !group.as<Dict>().contains("param_names");
  };
  const auto* list = groups.get_if<List>();
  return list != nullptr && !list->empty() && std::ranges::all_of(*list, is_named) &&
         !contains_tensor(groups);
}

std::optional<std::string> merge_groups(List& groups, const List& more) {
  std::vector<Value> settings;
  std::unordered_map<std::string, std::size_t> group_of;
  for (const Value& group : groups) {
    for (const Value& name : keys_of_group(group))
      group_of.emplace(name.as<std::string>(), settings.size());
    settings.emplace_back(hyperparameters_of(group.as<Dict>()));
  }
  for (std::size_t i = 0; i < more.size(); ++i) {
    const Value own = hyperparameters_of(more[i].as<Dict>());
    // Among several groups with these settings, the one at the same position is preferred.
    const std::size_t home = i < settings.size() && settings[i] == own
                                 ? i
                                 : std::ranges::find(settings, own) - settings.begin();
    if (home == groups.size()) {
      settings.push_back(own);
      groups.emplace_back(more[i]).as<Dict>()["params"] = List();
    }
    for (const Value& name : keys_of_group(more[i])) {
      const auto [known, is_new] = group_of.emplace(name.as<std::string>(), home);
      if (is_new) keys_of_group(groups[home]).push_back(name);
      if (settings[known->second] != own) return known->first;
    }
  }
  return std::nullopt;
}

}  // namespace shardwright
