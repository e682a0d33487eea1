// The optimizer of a `torch_dist` checkpoint. Its settings are in the common state, and its tensors
// under "optimizer.state.KIND.PARAMETER", or in buckets that name no parameter.
#include <algorithm>

#include "formats/megatron/megatron.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::megatron {
namespace {

using frameworks::Field;

bool is_true(const Field& flag) { return flag && flag.value() == Value(true); }

// Megatron gives no weight decay to biases and vectors. Layers and experts add a leading axis each.
bool is_decayed(const std::string& name, const Shape& shape, const Field& arguments) {
  if (is_true(arguments["apply_wd_to_qk_layernorm"]) &&
      (name.find("q_layernorm.") != name.npos || name.find("k_layernorm.") != name.npos))
    return true;
  const auto stacks = [&](const std::string& word) {
    const std::size_t at = ("." + name).rfind(word);
    return at != name.npos &&
           std::isdigit(static_cast<unsigned char>(name[at + word.size() - 1])) == 0;
  };
  return !name.ends_with(".bias") &&
         std::ssize(shape) - int{stacks(".layers.")} - int{stacks(".experts.")} != 1;
}

struct SavedGroup {
  Field settings;
  Field step;
  // What its optimizer puts before a key, if the chain does that.
  std::string prefix;
};

// Under expert parallelism there is a chain of optimizers by number, and the experts have their
// own.
std::vector<SavedGroup> saved_groups(const Field& optimizer) {
  std::vector<SavedGroup> groups;
  const auto add = [&](const Field& outer, const std::string& prefix) {
    const Field inner = outer["optimizer"] ? outer["optimizer"] : outer;
    for (const Field& group : inner["param_groups"].items())
      groups.push_back(
          {group, group["step"] ? group["step"] : inner["state"]["common_step"], prefix});
  };
  add(optimizer, "");
  for (int number = 0; optimizer[number]; ++number)
    add(optimizer[number], fmt::format("chained_{}.", number));
  return groups;
}

// Megatron does not save which group a parameter is in. Nothing unless just one can be meant.
std::optional<std::size_t> group_of(const std::vector<SavedGroup>& groups, std::string_view prefix,
                                    bool decays, bool is_expert) {
  const auto is_for_experts = [](const SavedGroup& group) {
    return is_true(group.settings["is_expert_parallel"]);
  };
  is_expert = is_expert && std::ranges::any_of(groups, is_for_experts);
  const auto fits = [&](const SavedGroup& group) {
    const Field multiplier = group.settings["wd_mult"];
    return multiplier && decays == (multiplier.value() != Value(0.0)) &&
           is_expert == is_for_experts(group) && (prefix.empty() || prefix == group.prefix);
  };
  if (std::ranges::count_if(groups, fits) != 1) return std::nullopt;
  return std::ranges::find_if(groups, fits) - groups.begin();
}

Dict first_state(const SavedGroup& group) {
  if (!group.step) return {};
  return {{"step", is_tensor(group.step.value())
                       ? Value(StoredTensor(make_untied_entry(group.step.tensor())))
                       : group.step.value()}};
}

bool has_buckets(const Dict& root) {
  return std::ranges::any_of(root, [](const DictItem& item) {
    return key_name(item.key).find("optimizer.distributed.dp_group_idx_") != std::string::npos;
  });
}

}  // namespace

// Leaves the keys as they are unless all can be placed.
void nest_optimizer(const Field& common, Catalog& catalog) {
  Dict& root = catalog.root.as<Dict>();
  if (has_buckets(root)) {
    catalog.losses.emplace_back(
        "the optimizer's state lies in Megatron's buckets, which name no parameter, so only "
        "Megatron can load it. For state by parameter, resume there and save with "
        "--dist-ckpt-optim-fully-reshardable. The weights can be read as they are");
    return;
  }
  constexpr std::string_view kStart = "optimizer.state.";
  const std::vector<SavedGroup> saved = saved_groups(common["optimizer"]);
  List groups;
  for (const SavedGroup& group : saved)
    groups.emplace_back(group.settings.dict()).as<Dict>()["params"] = List();
  Dict state;
  std::vector<Value> placed;
  for (const auto& [key, value] : root) {
    const std::string whole = key_name(key);
    const std::size_t prefix = whole.starts_with("chained_") ? whole.find('.') + 1 : 0;
    const std::string name = whole.substr(prefix);
    const std::size_t dot = name.find('.', kStart.size());
    if (!name.starts_with(kStart) || dot == name.npos || !is_tensor(value)) continue;
    const std::string parameter = name.substr(dot + 1);
    if (!state.contains(parameter)) {
      const auto group =
          group_of(saved, whole.substr(0, prefix),
                   is_decayed(parameter, value.as<StoredTensor>().shape(), common["args"]),
                   parameter.find(".experts.") != parameter.npos);
      if (!group) return;
      groups[*group].as<Dict>().at("params").as<List>().emplace_back(parameter);
      state[parameter] = first_state(saved[*group]);
    }
    Value& place = state.at(parameter).as<Dict>()[name.substr(kStart.size(), dot - kStart.size())];
    if (prefix > 0 && is_tensor(place)) return;  // Two optimizers of the chain have it.
    place = value;
    placed.push_back(key);
  }
  if (placed.empty() || root.contains("optimizer")) return;
  for (const Value& key : placed) root.erase(key);
  root["optimizer"] = Dict{{"state", std::move(state)}, {"param_groups", std::move(groups)}};
}

}  // namespace shardwright::megatron
