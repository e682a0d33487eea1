#include <algorithm>

#include "formats/megatron/megatron.h"
#include "formats/torch/fields.h"
#include "formats/torch/torch_file.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace frameworks {
namespace {

// Megatron gives no weight decay to biases and vectors. Layers and experts add a leading axis each.
bool is_undecayed(const std::string& name, const Shape& shape) {
  const auto stacks = [&](const std::string& word) {
    const std::size_t at = ("." + name).rfind(word);
    return at != name.npos &&
           std::isdigit(static_cast<unsigned char>(name[at + word.size() - 1])) == 0;
  };
  return name.ends_with(".bias") ||
         std::ssize(shape) - int{stacks(".layers.")} - int{stacks(".experts.")} == 1;
}

// Megatron drops the key "model" when it saves a training state.
void nest_model(Dict& root) {
  Dict nested{{"model", Dict()}};
  for (auto& [key, value] : root) {
    const std::string name = key_name(key);
    const bool is_beside = name.find("optimizer") < name.find('.') ||
                           name.starts_with("chained_") || name.starts_with("rng_state") ||
                           name.starts_with("rerun_state");
    (is_beside ? nested : nested.at("model").as<Dict>())[key] = std::move(value);
  }
  root = std::move(nested);
}

// From "optimizer.state.KIND.PARAMETER". Leaves the keys as they are unless all can be placed.
void nest_optimizer(Dict& root, const Field& common) {
  constexpr std::string_view kPrefix = "optimizer.state.";
  const Field inner =
      common["optimizer"]["optimizer"] ? common["optimizer"]["optimizer"] : common["optimizer"];
  const std::vector<Field> saved = inner["param_groups"].items();
  List groups;
  for (const Field& group : saved) groups.emplace_back(group.dict()).as<Dict>()["params"] = List();
  Dict state;
  std::vector<Value> placed;
  for (const auto& [key, value] : root) {
    const std::string name = key_name(key);
    const std::size_t dot = name.find('.', kPrefix.size());
    if (!name.starts_with(kPrefix) || dot == name.npos || !is_tensor(value)) continue;
    const std::string parameter = name.substr(dot + 1);
    if (!state.contains(parameter)) {
      const bool decays = !is_undecayed(parameter, value.as<StoredTensor>().shape());
      const auto fits = [&](const Field& group) {
        return group["wd_mult"] && decays == (group["wd_mult"].value() != Value(0.0));
      };
      if (std::ranges::count_if(saved, fits) != 1) return;
      const auto group = std::ranges::find_if(saved, fits);
      groups[group - saved.begin()].as<Dict>().at("params").as<List>().emplace_back(parameter);
      Dict& own = (state[parameter] = Dict()).as<Dict>();
      const Field step = (*group)["step"] ? (*group)["step"] : inner["state"]["common_step"];
      if (step) {
        own["step"] = is_tensor(step.value())
                          ? Value(StoredTensor(make_untied_entry(step.tensor())))
                          : step.value();
      }
    }
    state.at(parameter).as<Dict>()[name.substr(kPrefix.size(), dot - kPrefix.size())] = value;
    placed.push_back(key);
  }
  if (placed.empty() || root.contains("optimizer")) return;
  for (const Value& key : placed) root.erase(key);
  root["optimizer"] = Dict{{"state", std::move(state)}, {"param_groups", std::move(groups)}};
}

}  // namespace
}  // namespace frameworks

void note_megatron_arguments(const frameworks::Field& arguments, Catalog& catalog) {
  if (!arguments || !arguments.value().is<Object>()) return;
  const Value* state = arguments.value().as<Object>().parts.find("state");
  if (state == nullptr) return;
  for_each_child(*state, [&](const Value& key, const Value& value) {
    if (!value.is<bool>() && !value.is<std::int64_t>()) return;
    catalog.surroundings.numbers["args." + key_name(key)] =
        value.is<bool>() ? std::int64_t{value.as<bool>()} : value.as<std::int64_t>();
  });
}

void complete_torch_dist(Store& files, const std::string& directory, Catalog& catalog) {
  using namespace frameworks;
  auto* root = catalog.root.get_if<Dict>();
  if (root == nullptr) return;
  const std::string path = path_inside(directory, "common.pt", directory);
  Value common;
  if (files.kind(path) == PathKind::file) {
    common = open_torch_file(*files.open(path)).root;
  } else if (const Field item = Field(&catalog.root, "")["common_state/shard_0_1"][0]) {
    common = item.value();
    root->erase("common_state/shard_0_1");
  }
  if (common.is<None>() || common == Value(Dict())) return;
  if (root->contains("common_state")) {
    fail<FormatError>("{}: would be named common_state, which the checkpoint already has",
                      printable(path));
  }
  const Field fields(&common, printable(path));
  note_megatron_arguments(fields["args"], catalog);
  if (fields["args"] || fields["optimizer"]) nest_model(*root);
  nest_optimizer(*root, fields);
  (*root)["common_state"] = std::move(common);
}

}  // namespace shardwright
