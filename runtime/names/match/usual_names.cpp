#include "runtime/names/match/usual_names.h"

#include <algorithm>

#include "runtime/names/match/wrappers.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// In the place of a key: the tensors that lie at the top of the tree, beside its other parts.
constexpr std::string_view kLooseTensors = "*";

struct Alias {
  std::string_view usual;
  /// If this has a list, it must have one item, which is then the part.
  std::string_view key;
  /// A key below that, if the part lies there.
  std::string_view inner;
  /// The start of a key that must be asked for too.
  std::string_view along_with;
};

struct Dialect {
  /// The tree has all of these keys.
  std::vector<std::string_view> signs;
  std::vector<Alias> aliases;
};

const Dialect* dialect_of(const Value& root) {
  static const std::vector<Dialect> dialects{
      {{"pytorch-lightning_version"},
       // Under WeightAveraging, "state_dict" has the average, and training goes on from these.
       {{"model", "current_model_state", "", "optimizer"},
        {"model", "state_dict"},
        {"optimizer", "optimizer_states"},
        {"optimizer", "optimizer_0"},
        {"scheduler", "lr_schedulers"},
        {"scaler", "MixedPrecision"},
        {"scaler", "FSDPPrecision"},
        {"step", "global_step"}}},
      // Lightning's shards, without the file beside them.
      {{"optimizer_0"}, {{"model", "state_dict"}, {"optimizer", "optimizer_0"}}},
      {{"ds_version"}, {{"scheduler", "lr_scheduler"}, {"step", "global_steps"}}},
      // torchtitan.
      {{"optimizer", "lr_scheduler"},
       {{"model", kLooseTensors}, {"scheduler", "lr_scheduler"}, {"step", "train_state", "step"}}}};
  const auto has = [&](std::string_view key) { return root.as<Dict>().contains(std::string(key)); };
  for (const Dialect& dialect : dialects) {
    if (root.is<Dict>() && std::ranges::all_of(dialect.signs, has)) return &dialect;
  }
  return nullptr;
}

Value take_loose_tensors(Dict& root) {
  Dict model;
  for (const DictItem& item : root) {
    if (is_tensor(item.value) || key_name(item.key).ends_with("_extra_state"))
      model[item.key] = item.value;
  }
  if (!looks_like_module_state(model)) return {};
  for (const DictItem& item : model) root.erase(item.key);
  return model;
}

// None if the tree has no such part, or several.
Value take_part(Dict& root, const Alias& alias) {
  if (alias.key == kLooseTensors) return take_loose_tensors(root);
  const std::string key(alias.key);
  const Value* part = root.find(key);
  if (part == nullptr || (key == "optimizer_0" && root.contains("optimizer_1"))) return {};
  if (!alias.inner.empty()) {
    part = part->is<Dict>() ? part->as<Dict>().find(std::string(alias.inner)) : nullptr;
    return part != nullptr ? *part : Value();
  }
  if (!part->is<List>()) return root.pop(key);
  return part->as<List>().size() == 1 ? std::move(root.pop(key).as<List>()[0]) : Value();
}

}  // namespace

bool has_names_of_a_tool(const Catalog& catalog) { return dialect_of(catalog.root) != nullptr; }

void give_usual_names(Catalog& catalog, const std::vector<std::string>& keys) {
  const Dialect* dialect = dialect_of(catalog.root);
  if (dialect == nullptr) return;
  Dict& root = catalog.root.as<Dict>();
  const auto is_asked = [&](std::string_view key) { return std::ranges::count(keys, key) > 0; };
  for (const Alias& alias : dialect->aliases) {
    const std::string usual(alias.usual);
    const auto has_it = [&](const DictItem& item) { return is_under(key_name(item.key), usual); };
    if (!is_asked(usual) || std::ranges::any_of(root, has_it)) continue;
    const auto is_wanted_too = [&](const std::string& key) {
      return key.starts_with(alias.along_with);
    };
    if (!std::ranges::any_of(keys, is_wanted_too)) continue;
    // A target that has both names gets the part under both.
    const Value* twin = is_asked(alias.key) ? root.find(std::string(alias.key)) : nullptr;
    const Value stored = twin != nullptr ? *twin : Value();
    if (Value part = take_part(root, alias); !part.is<None>()) root[usual] = std::move(part);
    if (twin != nullptr) root[std::string(alias.key)] = stored;
  }
}

void keep_model_with(Catalog& catalog, const std::string& name) {
  if (dialect_of(catalog.root) == nullptr) return;
  Catalog trial{catalog.root};
  give_usual_names(trial, {"model"});
  Value* model = trial.root.as<Dict>().find("model");
  const std::string bare = without_wrappers(name);
  const auto is_it = [&](const DictItem& item) {
    return without_wrappers(key_name(item.key)) == bare;
  };
  if (model != nullptr && model->is<Dict>() && std::ranges::any_of(model->as<Dict>(), is_it))
    catalog.root = std::move(*model);
}

}  // namespace shardwright
