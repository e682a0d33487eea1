#include "runtime/names/adapter/adapter.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/names/match/wrappers.h"
#include "shard/computation.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model";

// The settings that are heeded, or that cannot change what a merge gives. Any other that is turned
// on is refused, so that a later PEFT's variants are not taken for plain LoRA.
constexpr std::array kPlainSettings{"alpha_pattern",
                                    "auto_mapping",
                                    "base_model_name_or_path",
                                    "bias",
                                    "ensure_weight_tying",
                                    "eva_config",
                                    "exclude_modules",
                                    "fan_in_fan_out",
                                    "inference_mode",
                                    "init_lora_weights",
                                    "layers_pattern",
                                    "layers_to_transform",
                                    "lora_alpha",
                                    "lora_bias",
                                    "lora_dropout",
                                    "megatron_core",
                                    "merge_weights",
                                    "modules_to_save",
                                    "modules_to_tie",
                                    "peft_type",
                                    "peft_version",
                                    "qalora_group_size",
                                    "r",
                                    "rank_pattern",
                                    "revision",
                                    "runtime_config",
                                    "target_modules",
                                    "target_modules_to_tie",
                                    "task_type",
                                    "use_rslora"};
// The other ways to start an adapter change the base's weights, as PiSSA does.
constexpr std::array kPlainStarts{"gaussian", "eva", "orthogonal", "mica", "nora"};

bool is_turned_on(const Value& setting) {
  if (const auto* dict = setting.get_if<Dict>()) return !dict->empty();
  if (const std::vector<Value>* items = sequence_in(setting)) return !items->empty();
  return !setting.is<None>() && setting != Value(false);
}

class LoraSettings {
 public:
  LoraSettings(const std::string& path, const Value& config) : path_(printable(path)) {
    if (!config.is<Dict>() || !config.as<Dict>().contains("peft_type"))
      fail<FormatError>("{}: adapter_config.json has no peft_type", path_);
    settings_ = config.as<Dict>();
    for (const auto& [key, value] : settings_) {
      const std::string name = key_name(key);
      const bool is_plain =
          name == "peft_type" ? value == Value("LORA")
          : name == "init_lora_weights"
              ? value.is<bool>() || std::ranges::count(kPlainStarts, key_name(value)) > 0
              : std::ranges::count(kPlainSettings, name) > 0 || !is_turned_on(value);
      if (is_plain) continue;
      fail<FormatError>(
          "{}: the adapter has {}={:.60}, and only plain LoRA is merged. Use PEFT's "
          "merge_and_unload()",
          path_, printable(name), repr(value));
    }
  }

  bool flag(const char* name) const {
    const Value* found = settings_.find(name);
    if (found != nullptr && !found->is<bool>() && !found->is<None>())
      fail<FormatError>("{}: adapter_config.json has no flag for {}", path_, name);
    return found != nullptr && is_turned_on(*found);
  }

  // The first of `patterns` that fits the end of a module's name wins, as in PEFT.
  double number_for(const std::string& module, const char* name, const char* patterns) {
    const Value* number = settings_.find(name);
    if (const Value* list = settings_.find(patterns); list != nullptr && list->is<Dict>()) {
      const auto fits = [&](const DictItem& item) { return matches(key_name(item.key), module); };
      const auto first = std::ranges::find_if(list->as<Dict>(), fits);
      if (first != list->as<Dict>().end()) number = &first->value;
    }
    if (number != nullptr && number->is<double>()) return number->as<double>();
    if (number == nullptr || !number->is<std::int64_t>())
      fail<FormatError>("{}: adapter_config.json has no number for {} of {}", path_, name,
                        quote(module));
    return static_cast<double>(number->as<std::int64_t>());
  }

  bool saves_module_of(std::string_view tensor) const {
    for (const char* key : {"modules_to_save", "modules_to_tie"}) {
      const Value* listed = settings_.find(key);
      if (listed == nullptr || sequence_in(*listed) == nullptr) continue;
      for (const Value& module : *sequence_in(*listed)) {
        if (tensor.find(key_name(module) + ".") != tensor.npos) return true;
      }
    }
    return false;
  }

 private:
  bool matches(const std::string& pattern, const std::string& module) {
    if (!compiled_.contains(pattern))
      compiled_.try_emplace(pattern, fmt::format(R"((.*\.)?({}))", pattern), RE2::Quiet);
    const RE2& regex = compiled_.at(pattern);
    if (!regex.ok()) {
      fail<FormatError>("{}: the pattern {} in adapter_config.json is not supported: {}", path_,
                        quote(pattern), printable(regex.error()));
    }
    return RE2::FullMatch(module, regex);
  }

  std::string path_;
  Dict settings_;
  std::map<std::string, RE2> compiled_;
};

struct LoraPart {
  std::string_view suffix;
  EntryPtr LoraUpdate::*field;
  bool is_embedding = false;
};

constexpr std::array kLoraParts{
    LoraPart{"lora_A.weight", &LoraUpdate::a}, LoraPart{"lora_B.weight", &LoraUpdate::b},
    LoraPart{"lora_B.bias", &LoraUpdate::bias}, LoraPart{"lora_embedding_A", &LoraUpdate::a, true},
    LoraPart{"lora_embedding_B", &LoraUpdate::b, true}};

// With embeddings or biases, PEFT also saves a copied module's original, and the copy a second
// time. It loads neither.
bool is_spare_copy(const std::string& name, const std::vector<NamedEntry>& tensors) {
  for (const std::string_view part : {".original_module.", ".modules_to_save."}) {
    const std::size_t at = name.find(part);
    if (at == name.npos) continue;
    const std::string own = std::string(name).replace(at, part.size(), ".");
    return std::ranges::count(tensors, own, &NamedEntry::name) > 0;
  }
  return false;
}

void add_tensor(Adapter& adapter, const NamedEntry& tensor, const LoraSettings& settings) {
  std::string name = without_wrappers(tensor.name);
  if (is_below(name, kPeftPrefix)) name = std::string(relative_name(name, kPeftPrefix));
  const auto refuse = [&](std::string_view why) {
    fail<FormatError>("{}: {} {}", printable(adapter.path), quote(tensor.name), why);
  };
  require_readable(*tensor.entry, tensor.name);
  for (const LoraPart& part : kLoraParts) {
    if (!ends_in(name, part.suffix)) continue;
    LoraUpdate& update = adapter.updates[name.substr(0, name.size() - part.suffix.size() - 1)];
    if (update.*part.field) refuse("is there twice");
    if (!is_floating_point(tensor.entry->dtype) || !is_computable(tensor.entry->dtype))
      refuse(fmt::format("is {}", to_string(tensor.entry->dtype)));
    update.*part.field = tensor.entry;
    update.is_embedding = part.is_embedding;
    update.sources.push_back(tensor.name);
    return;
  }
  if (name.find(".lora_") != name.npos)
    refuse("is no tensor that save_pretrained() writes for plain LoRA");
  const bool is_of_base = last_component(parent_name(name)) == "base_layer";
  if (is_of_base) name = join_name(parent_name(parent_name(name)), last_component(name));
  const WholeTensor whole{tensor.entry, tensor.name, !is_of_base && settings.saves_module_of(name)};
  if (!adapter.replacements.emplace(name, whole).second) refuse("is there twice");
}

}  // namespace

Adapter parse_adapter(const std::string& path, const Value& config, const Value& tensors) {
  LoraSettings settings(path, config);
  Adapter adapter{.path = path,
                  .fan_in_fan_out = settings.flag("fan_in_fan_out"),
                  .keeps_ties = settings.flag("ensure_weight_tying")};
  const std::vector<NamedEntry> all = stored_tensors(tensors);
  for (const NamedEntry& tensor : all) {
    if (!is_spare_copy(tensor.name, all)) add_tensor(adapter, tensor, settings);
  }
  if (adapter.updates.empty())
    fail<FormatError>("{}: the adapter has no LoRA tensors", printable(path));
  for (auto& [module, update] : adapter.updates) {
    if (!update.a || !update.b) {
      fail<FormatError>("{}: {} lacks the other half of its pair", printable(path),
                        quote(update.sources[0]));
    }
    const double rank = settings.number_for(module, "r", "rank_pattern");
    const Shape& a = update.a->shape;
    const Shape& b = update.b->shape;
    if (a.size() < 2 || b.size() != a.size() || a[0] < 1 || static_cast<double>(a[0]) != rank ||
        b[1] != a[0] || numel(b) != b[0] * b[1]) {
      fail<FormatError>("{}: {} has the rank {} in adapter_config.json, but tensors of {} and {}",
                        printable(path), quote(module), rank, to_string(a), to_string(b));
    }
    update.scale = settings.number_for(module, "lora_alpha", "alpha_pattern") /
                   (settings.flag("use_rslora") ? std::sqrt(rank) : rank);
  }
  return adapter;
}

}  // namespace shardwright
