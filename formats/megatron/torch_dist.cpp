// Reads what `torch_dist` has beyond DCP: its common state.
#include "formats/megatron/megatron.h"
#include "formats/torch/torch_file.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::megatron {
namespace {

using frameworks::Field;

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

// A tensor that we wrote under two keys is read under one.
void drop_second_keys(const Field& second_keys, const std::string& directory, Catalog& catalog) {
  const Field root(&catalog.root, printable(directory));
  for (const auto& [second, first] : second_keys.dict()) {
    catalog.equalities.push_back(
        {root[first].tensor(), root[second].tensor(),
         fmt::format("{}: {} and {} were written as one tensor, but differ", printable(directory),
                     quote(key_name(first)), quote(key_name(second)))});
    catalog.root.as<Dict>().erase(second);
  }
}

}  // namespace

void complete_torch_dist(Store& files, const std::string& directory, Catalog& catalog) {
  auto* root = catalog.root.get_if<Dict>();
  if (root == nullptr) return;
  const std::string path = path_inside(directory, kCommonName, directory);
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
  note_arguments(fields[kOwnItem][kArgumentsKey], catalog);
  note_config(fields[kOwnItem], catalog);
  drop_second_keys(fields[kOwnItem][kSecondKeysKey], directory, catalog);
  note_arguments(fields["args"], catalog);
  if (fields["args"] || fields["optimizer"]) nest_model(*root);
  nest_optimizer(fields, catalog);
  (*root)["common_state"] = std::move(common);
}

}  // namespace shardwright::megatron
