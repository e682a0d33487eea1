#include "formats/hf/asset_plan.h"

#include <algorithm>
#include <set>

#include "formats/hf/assets.h"
#include "formats/hf/config_changes.h"
#include "formats/hf/hf.h"
#include "formats/hf/model_config.h"
#include "formats/hf/model_weights.h"
#include "formats/hf/refusals.h"
#include "formats/hf/source_config.h"
#include "shard/fail.h"

namespace shardwright::hf {
namespace {

std::string text_of(Store& files, const std::string& folder, const std::string& name) {
  const auto file = files.open(path_inside(folder, name, folder));
  return file->read_string(0, file->size());
}

// Nothing for a quantised model, whose dtype is not that of its weights.
std::optional<DType> stated_dtype(const std::string& config) {
  std::string name = config_text(config, "dtype");
  if (name.empty()) name = config_text(config, "torch_dtype");
  return is_quantized(config) ? std::nullopt : parse_dtype(name);
}

class AssetPlanner {
 public:
  AssetPlanner(Store& files, const WriteRequest& request, const std::vector<NamedEntry>& tensors,
               const std::vector<std::string>& staying, const RefuseBeside& refuse_beside)
      : files_(files),
        request_(request),
        tensors_(tensors),
        staying_(staying),
        refuse_beside_(refuse_beside) {}

  AssetPlan run() && {
    choose_assets();
    refuse_stale_assets();
    if (!is_adapter_export(request_)) {
      plan_.warnings = warnings_about_source(request_);
      choose_config();
    }
    return std::move(plan_);
  }

 private:
  bool is_copied(std::string_view name) const {
    return std::ranges::binary_search(plan_.copied, name);
  }
  bool stays(std::string_view name) const { return std::ranges::binary_search(staying_, name); }

  void choose_assets() {
    if (!request_.source.empty()) source_folder_ = assets_beside(files_, request_.source);
    plan_.folder = request_.model.assets.empty() ? source_folder_ : request_.model.assets;
    if (!plan_.folder.empty()) plan_.copied = list_assets(files_, plan_.folder);
    plan_.made = request_.model.own_assets;
    // Beside a config.json, an adapter would be taken for a whole model.
    if (is_adapter_export(request_)) {
      std::erase_if(plan_.copied,
                    [](const auto& name) { return kind_of_asset(name) == AssetKind::model; });
    }
    // A live model that is no longer quantised has no use for the settings of its base.
    if (plan_.made.contains(kConfigName)) {
      std::string& config = plan_.made[kConfigName];
      config = config_with_changes(request_, tensors_, config, /*is_from_elsewhere=*/true);
      if (!is_quantized(config)) std::erase_if(plan_.copied, is_quantizer_config);
    }
    for (const std::string& name : plan_.copied) {
      if (!plan_.made.contains(name))
        require_whole_asset(files_, path_inside(plan_.folder, name, plan_.folder));
    }
  }

  // A live model's own comes first, then that of the assets, and then the better of the
  // destination's and the source's.
  void choose_config() {
    if (!plan_.made.contains(kConfigName) && !is_copied(kConfigName)) {
      const SourceConfig own = config_of_source(request_, tensors_);
      if (!stays(kConfigName)) return make_config(own);
      if (!own.text.empty() &&
          is_model_config(files_, path_inside(request_.path, kConfigName, request_.path))) {
        const std::string old = text_of(files_, request_.path, kConfigName);
        if (supersedes(request_, tensors_, own.text, old)) return replace_old_config(own, old);
      }
    }
    fit_config();
    std::erase_if(plan_.copied, [&](const std::string& name) { return plan_.made.contains(name); });
    // Adapters alone, beside a model's configuration, would be taken for that model.
    if (std::ranges::any_of(tensors_, [](const NamedEntry& tensor) {
          return tensor.name.find(".lora_") != std::string::npos;
        })) {
      refuse_adapters(request_, tensors_, "base_model.model.");
    }
  }

  void make_config(const SourceConfig& own) {
    if (!own.warning.empty()) plan_.warnings.push_back(own.warning);
    if (own.text.empty()) return;
    const std::string config =
        config_with_changes(request_, tensors_, own.text, /*is_from_elsewhere=*/true);
    if (!request_.catalog.surroundings.config.empty())
      refuse_contradiction(request_, tensors_, config, "that the source keeps");
    plan_.made[kConfigName] = with_fitting_dtype(config);
  }

  void replace_old_config(const SourceConfig& own, const std::string& old) {
    make_config(own);
    const std::string& config = plan_.made.at(kConfigName);
    const bool is_other_model = config_text(config, "model_type") != config_text(old, "model_type");
    refuse_beside_(names_where(staying_, [&](std::string_view name) {
      if (name == kConfigName || is_copied(name)) return false;
      return is_other_model ? is_asset(name) : is_quantizer_config(name) && !is_quantized(config);
    }));
  }

  std::string with_fitting_dtype(const std::string& config) const {
    const std::optional<DType> stated = stated_dtype(config);
    const std::optional<DType> better = stated ? better_dtype(tensors_, *stated) : std::nullopt;
    return better ? config_with_dtype(config, *better) : config;
  }

  // Transformers would read what is left of another model's tokenizer, or its generation settings,
  // together with the new files. What lies beside unchanged ones has been put there for this model.
  void refuse_stale_assets() const {
    const std::vector<std::string> staying = with_templates(files_, request_.path, staying_);
    std::set<AssetKind> changed;
    for (const std::string& name : plan_.copied) {
      if (plan_.made.contains(name) &&
          files_.kind(path_inside(plan_.folder, name, plan_.folder)) == PathKind::missing)
        continue;
      if (!std::ranges::binary_search(staying, name) ||
          text_of(files_, plan_.folder, name) != text_of(files_, request_.path, name)) {
        changed.insert(kind_of_asset(name));
      }
    }
    std::vector<std::string> stale;
    std::ranges::copy_if(staying, std::back_inserter(stale), [&](const std::string& name) {
      return is_asset(name) && changed.contains(kind_of_asset(name)) && !is_copied(name) &&
             !request_.model.own_assets.contains(name);
    });
    refuse_beside_(stale);
  }

  // A configuration that is not the live model's own was written for other weights than these.
  void fit_config() {
    const bool is_new = is_copied(kConfigName);
    if (plan_.made.contains(kConfigName)) return fit_own_config();
    const std::string& folder = is_new ? plan_.folder : request_.path;
    const std::string given = text_of(files_, folder, kConfigName);
    const std::string config =
        config_with_changes(request_, tensors_, given, !is_same_file(folder, source_folder_));
    if (config != given) plan_.made[kConfigName] = config;
    if (is_quantized(given) && !is_quantized(config)) {
      std::erase_if(plan_.copied, is_quantizer_config);
      refuse_beside_(names_where(staying_, is_quantizer_config));
    }
    std::optional<DType> dtype = request_.model.weights_dtype;
    // Many programs keep settings of their own in a config.json.
    if (is_new || !config_text(config, "model_type").empty()) {
      refuse_hidden_weights(folder, config);
      refuse_contradiction(request_, tensors_, config, "in " + printable(folder));
      if (!is_new) refuse_doubtful_old_config(request_, tensors_);
      if (!dtype) dtype = changed_dtype(folder, config);
    }
    if (dtype) plan_.made[kConfigName] = config_with_dtype(config, *dtype);
  }

  // A live model's own is right, unless a policy changes the weights.
  void fit_own_config() {
    std::string& config = plan_.made[kConfigName];
    const auto is_cast = [](const NamedEntry& tensor) {
      return conversion_of(*tensor.entry).stored() != tensor.entry->dtype;
    };
    if (std::ranges::any_of(tensors_, is_cast)) config = with_fitting_dtype(config);
  }

  // Names that differ from the source's own are what a policy has asked for.
  void refuse_hidden_weights(const std::string& folder, const std::string& config) const {
    if (request_.model.whole_snapshot || is_same_file(folder, source_folder_)) return;
    const std::set<std::string> names = weight_names_in(files_, folder);
    if (are_named_otherwise(tensors_, names)) {
      fail<UsageError>(
          "{}: names such as {} are unlike those of the weights in {}, such as {}, so "
          "from_pretrained() would not find them. Rename them with a policy, or write them as they "
          "are with {}",
          printable(request_.path), quote(tensors_.front().name), printable(folder),
          quote(*names.begin()), whole_snapshot_option());
    }
    const std::string prefix = hiding_prefix(tensors_, names, config);
    if (prefix.empty()) return;
    fail<UsageError>(
        "{}: the names start with {}, unlike those of the weights in {}, so from_pretrained() "
        "would find none of them. {} the rule `strip_prefix: {}`, or write them as they are with "
        "{}",
        printable(request_.path), quote(prefix + "."), printable(folder),
        request_.source.empty() ? "Save the model that lies under that name, convert with"
                                : "Give a policy with",
        printable(prefix), whole_snapshot_option());
  }

  // from_pretrained() casts the weights to the dtype that the configuration names, if it names one.
  std::optional<DType> changed_dtype(const std::string& folder, const std::string& config) const {
    const std::optional<DType> stated = stated_dtype(config);
    if (!stated) return std::nullopt;
    const std::optional<DType> better = better_dtype(tensors_, *stated);
    // A model that is only written again keeps the configuration that its author gave it.
    if (better && is_same_file(folder, source_folder_) &&
        better_dtype(weights_in(files_, folder), *stated) == better)
      return std::nullopt;
    return better;
  }

  Store& files_;
  const WriteRequest& request_;
  const std::vector<NamedEntry>& tensors_;
  const std::vector<std::string>& staying_;
  const RefuseBeside& refuse_beside_;
  std::string source_folder_;
  AssetPlan plan_;
};

}  // namespace

AssetPlan plan_assets(Store& files, const WriteRequest& request,
                      const std::vector<NamedEntry>& tensors,
                      const std::vector<std::string>& staying, const RefuseBeside& refuse_beside) {
  return AssetPlanner(files, request, tensors, staying, refuse_beside).run();
}

bool is_adapter_export(const WriteRequest& request) {
  return request.model.own_assets.contains(kAdapterConfigName);
}

bool is_model_config(Store& files, const std::string& path) {
  constexpr std::int64_t kLongest = 16 << 20;
  if (files.kind(path) != PathKind::file) return false;
  const auto file = files.open(path);
  return file->read_string(0, std::min(file->size(), kLongest)).find("\"model_type\"") !=
         std::string::npos;
}

}  // namespace shardwright::hf
