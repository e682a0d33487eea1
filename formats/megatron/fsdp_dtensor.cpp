// Megatron-FSDP's `fsdp_dtensor`: plain DCP of the training state. Its names have the wrappers'
// prefixes, each gated `linear_fc1` is cut in two, and each parameter has its group's settings.
#include <algorithm>

#include "formats/megatron/megatron.h"
#include "shard/fail.h"
#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright::megatron {
namespace {

using frameworks::Field;

constexpr const char* kSettingsByParameter = "param_to_group_meta";

std::string without_modules(const Value& key) {
  std::string name = key_name(key);
  while (is_below(name, "module")) name = std::string(relative_name(name, "module"));
  return name;
}

// Of a weight, or of its optimizer state, in which the step is the same for both.
Value joined_halves(const Field& gate, const Field& up) try {
  if (gate.value().is<Dict>()) {
    Dict state;
    for (const DictItem& item : gate.dict())
      state[item.key] = joined_halves(gate[item.key], up[item.key]);
    if (state.size() != up.dict().size()) up.refuse("has other state than its gate half");
    return state;
  }
  if (!is_tensor(gate.value()) || gate.tensor()->shape.empty()) return gate.value();
  if (gate.tensor()->shape != up.tensor()->shape) up.refuse("has another shape than its gate half");
  return StoredTensor(views::concat({gate.tensor(), up.tensor()}, 0));
} catch (const UsageError& error) {
  up.refuse(error.what());
}

// Adds the items of `saved` to `all`, under the names that the model itself has.
void add_by_own_names(const Field& saved, Dict& all) {
  for (const auto& [key, value] : saved.dict()) {
    std::string name = without_modules(key);
    Value own = value;
    if (name.find(".linear_fc1.") != name.npos && (name.ends_with("_w") || name.ends_with("_v"))) {
      const std::string stem = key_name(key).substr(0, key_name(key).size() - 2);
      const Field gate = saved[stem + "_w"];
      if (name.ends_with("_v") && gate) continue;
      own = joined_halves(gate, saved[stem + "_v"]);
      name.resize(name.size() - 2);
    }
    if (all.contains(name)) saved[key].refuse("is a second value for " + quote(name));
    all[name] = std::move(own);
  }
}

bool is_by_name(const Field& optimizer) {
  return optimizer[kSettingsByParameter] && optimizer.dict().size() == (optimizer["state"] ? 2 : 1);
}

// Parameters with equal settings were in one group, or might as well have been.
Dict optimizer_by_name(const std::vector<Field>& chain) {
  Dict state;
  Dict settings;
  for (const Field& one : chain) {
    add_by_own_names(one["state"], state);
    add_by_own_names(one[kSettingsByParameter], settings);
  }
  List kinds;
  List groups;
  for (const auto& [name, own] : settings) {
    const Field group(&own, fmt::format("{}[{}]", kSettingsByParameter, repr(name)));
    const std::size_t number = std::ranges::find(kinds, own) - kinds.begin();
    if (number == kinds.size()) {
      kinds.push_back(own);
      groups.emplace_back(group.dict()).as<Dict>()["params"] = List();
    }
    groups[number].as<Dict>().at("params").as<List>().push_back(name);
    // The fused optimizers count steps by group.
    Value* held = state.find(name);
    if (held != nullptr && held->is<Dict>() && !held->as<Dict>().contains("step") && group["step"])
      held->as<Dict>()["step"] = group["step"].value();
  }
  return {{"state", std::move(state)}, {"param_groups", std::move(groups)}};
}

}  // namespace

void complete_fsdp_dtensor(const std::string& directory, Catalog& catalog) {
  const Field root(&catalog.root, printable(directory));
  const Field format = root["args"]["ckpt_format"];
  if (!format || format.value() != Value("fsdp_dtensor") || !root["model"]) return;
  if (const Field stages = root["args"]["pipeline_model_parallel_size"];
      stages && stages.integer() != 1) {
    stages.refuse(
        "is above 1, and fsdp_dtensor numbers each stage's layers from 0, so that they cannot be "
        "told apart");
  }
  note_arguments(root["args"], catalog);
  Dict model;
  add_by_own_names(root["model"], model);
  catalog.root.as<Dict>()["model"] = std::move(model);

  // There is one optimizer, or a chain of them by number. Any other form stays as it is.
  const Field optimizer = root["optimizer"];
  if (!optimizer || !optimizer.value().is<Dict>()) return;
  std::vector<Field> chain;
  for (const DictItem& item : optimizer.dict()) chain.push_back(optimizer[item.key]);
  if (is_by_name(optimizer)) chain = {optimizer};
  if (!chain.empty() && std::ranges::all_of(chain, is_by_name))
    catalog.root.as<Dict>()["optimizer"] = optimizer_by_name(chain);
}

}  // namespace shardwright::megatron
