// A model folder as Transformers' save_pretrained() leaves it.
#include <algorithm>
#include <array>
#include <set>

#include "formats/common/publish/directory_writer.h"
#include "formats/common/recognize/recognize.h"
#include "formats/hf/assets.h"
#include "formats/hf/config_changes.h"
#include "formats/hf/hf.h"
#include "formats/hf/model_config.h"
#include "formats/hf/model_weights.h"
#include "formats/megatron/config_check.h"
#include "formats/megatron/model_config.h"
#include "formats/safetensors/safetensors.h"
#include "shard/caller.h"
#include "shard/fail.h"

namespace shardwright::hf {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
// More than an index has around its list of tensors.
constexpr std::int64_t kIndexFrame = 256;

// A name that shows the state to be more than a model's weights, or empty.
std::string sign_of_snapshot(const Value& root) {
  if (!root.is<Dict>()) return {};
  constexpr std::array kKeys{"state_dict", "model",     "model_state_dict",     "model_state",
                             "module",     "optimizer", "optimizer_state_dict", "optimizer_states"};
  const auto is_part = [](const Value& node) { return !is_tensor(node) && contains_tensor(node); };
  std::string sign;
  bool has_part = false;
  for (const auto& [key, value] : root.as<Dict>()) {
    has_part = has_part || is_part(value);
    if (is_part(value) && std::ranges::find(kKeys, key_name(key)) != kKeys.end())
      return key_name(key);
    if (value.is<std::int64_t>()) sign = key_name(key);  // Such as the epoch.
  }
  if (!has_part) sign.clear();
  walk(root, [&](const std::string& name, const Value&) {
    if (name.ends_with("param_groups") || name.ends_with(".exp_avg")) sign = name;
    return sign.empty();
  });
  return sign;
}

std::string_view assets_option() {
  return for_caller({"--assets", "assets=", "SaveOptions::assets"});
}

std::string whole_snapshot_option() {
  return std::string(
      for_caller({"--whole-snapshot", "whole_snapshot=True", "SaveOptions::whole_snapshot"}));
}

// from_pretrained() would only warn of names that it does not know, and go on with random weights.
void refuse_snapshot(const WriteRequest& request) {
  const std::string sign =
      request.model.whole_snapshot ? "" : sign_of_snapshot(request.catalog.root);
  if (sign.empty()) return;
  fail<UsageError>(
      "{}: the state is a training snapshot, which holds {}, but hf is for a model's weights. Pick "
      "them {}, or write everything with {}",
      printable(request.path), quote(sign),
      for_caller({"with --select NAME", "by saving the model itself", "with a policy's select"}),
      whole_snapshot_option());
}

// PEFT moves each adapted layer's weights under "base_layer", and the model under "base_model".
void refuse_adapters(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                     std::string_view mark) {
  const auto find = [&](std::string_view part) {
    return std::ranges::find_if(
        tensors, [&](const NamedEntry& tensor) { return tensor.name.find(part) != part.npos; });
  };
  const auto marked = find(mark);
  if (request.model.whole_snapshot || marked == tensors.end()) return;
  if (find(".lora_") == tensors.end() && !marked->name.starts_with("base_model.model.")) return;
  fail<UsageError>(
      "{}: the state has PEFT's names, such as {}, under which from_pretrained() would not find "
      "the weights. Merge the adapters first, choose another format, or write it as it is with {}",
      printable(request.path), quote(marked->name), whole_snapshot_option());
}

// PyTorch's AveragedModel keeps the model under "module", beside its counter.
void refuse_averaged_model(const WriteRequest& request, const std::vector<NamedEntry>& tensors) {
  const Value& root = request.catalog.root;
  const auto is_inside = [](const NamedEntry& one) { return one.name.starts_with("module."); };
  if (request.model.whole_snapshot || !root.is<Dict>() || !root.as<Dict>().contains("n_averaged") ||
      std::ranges::none_of(tensors, is_inside)) {
    return;
  }
  fail<UsageError>(
      "{}: the state is an AveragedModel's, under whose names from_pretrained() would not find the "
      "weights. Pick them {}, or write everything with {}",
      printable(request.path),
      for_caller({"with --select module", "by saving its module", "with `select: module`"}),
      whole_snapshot_option());
}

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

std::int64_t size_in_bytes(const NamedEntry& tensor) {
  return numel(tensor.entry->shape) * size_of(tensor.entry->dtype);
}

// Such as model.fp16.safetensors, which from_pretrained(variant="fp16") reads, or its index.
bool is_variant_name(std::string_view name) {
  const auto lies_between = [&](std::string_view start, std::string_view end) {
    return name.size() > start.size() + end.size() && name.starts_with(start) &&
           name.ends_with(end);
  };
  return lies_between("model.", ".safetensors") || lies_between("pytorch_model.", ".bin") ||
         lies_between("model.safetensors.index.", ".json") ||
         lies_between("pytorch_model.bin.index.", ".json");
}

// Whether Transformers or Diffusers may read this file where model.safetensors is meant.
bool is_other_model_weights(std::string_view name) {
  return name == kPickledWeightsName || name == kPickledIndexName || is_variant_name(name) ||
         (name.starts_with("diffusion_pytorch_model") &&
          (name.ends_with(".safetensors") || name.ends_with(".bin")));
}

// Many programs keep settings of their own in a config.json.
bool is_model_config(Store& files, const std::string& path) {
  constexpr std::int64_t kLongest = 16 << 20;
  if (files.kind(path) != PathKind::file) return false;
  const auto file = files.open(path);
  return file->read_string(0, std::min(file->size(), kLongest)).find("\"model_type\"") !=
         std::string::npos;
}

class HfWriter final : public DirectoryWriter {
 public:
  HfWriter(const WriteRequest& request, const Formats& formats)
      : DirectoryWriter(request, formats),
        tensors_(distinctly_named_tensors(request, "safetensors")) {
    refuse_snapshot(request);
    if (!is_adapter()) refuse_adapters(request, tensors_, ".base_layer.");
    refuse_averaged_model(request, tensors_);
    if (request.model.max_shard_size < 1)
      fail<UsageError>("the largest size of a shard must be above zero");
    std::int64_t filled = 0;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const std::int64_t size = size_in_bytes(tensors_[i]);
      // PEFT reads no index.
      if (!is_adapter() && filled > 0 && size > request.model.max_shard_size - filled) {
        starts_.push_back(i);
        filled = 0;
      }
      filled += size;
    }
    starts_.push_back(tensors_.size());
    // A live model's files get the order that the safetensors library would give them.
    for (std::size_t i = 0; i + 1 < starts_.size() && !request.model.own_assets.empty(); ++i) {
      std::ranges::sort(std::span(tensors_).subspan(starts_[i], starts_[i + 1] - starts_[i]), {},
                        [](const NamedEntry& tensor) {
                          return std::pair(-size_of(tensor.entry->dtype),
                                           std::string_view(tensor.name));
                        });
    }
  }

  bool is_sharded() const override { return false; }
  std::size_t file_count() const override { return starts_.size() - 1; }

  FileLayout file(std::size_t index) const override {
    FileLayout layout = safetensors::lay_out(tensors_in(index), request, index == 0);
    layout.path = path_of(file_name(index, {}));
    return layout;
  }

 private:
  // Whether this is the folder of a live model's PEFT adapter.
  bool is_adapter() const { return request.model.own_assets.contains(kAdapterConfig); }
  const char* weights_name() const { return is_adapter() ? kAdapterWeights : kWeightsName; }

  std::span<const NamedEntry> tensors_in(std::size_t index) const {
    return std::span(tensors_).subspan(starts_[index], starts_[index + 1] - starts_[index]);
  }

  std::string file_name(std::size_t index, const std::string& /*receipt*/) const override {
    return file_count() == 1
               ? weights_name()
               : fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, file_count());
  }

  std::string index_name() const override {
    return file_count() == 1 ? weights_name() : kIndexName;
  }

  CheckpointFiles find_own(const Directory& destination) const override {
    CheckpointFiles own;
    if (!is_adapter()) own = find_indexed(destination, kIndexName, ".safetensors");
    if (destination.has(weights_name()) && std::ranges::count(own.names, weights_name()) == 0)
      own.names.emplace_back(weights_name());
    return own;
  }

  // Also the files that Transformers would read with the new weights, or in their place.
  std::vector<std::string> rivals_among(const std::vector<std::string>& staying) const override {
    const bool replaces_source = is_in_place() && !old_names().empty();
    // A conversion in place cannot replace weights of another name, and their owner goes on reading
    // them. Mistral's folders are meant to have both.
    std::vector<std::string> unreplaced;
    if (is_in_place() && !replaces_source) unreplaced = formats.checkpoint_names(staying);
    std::erase(unreplaced, "consolidated.safetensors");
    std::vector<std::string> rivals = DirectoryWriter::rivals_among(staying);
    for (const std::string& name : staying) {
      const bool is_other_weights =
          is_other_model_weights(name) &&
          (request.model.weights_dtype || !is_same_file(request.source, final_path(name)));
      // from_pretrained() applies an adapter to whatever weights lie beside it.
      const bool is_other_adapter =
          is_adapter() ? name == "adapter_model.bin" : name == kAdapterConfig && !replaces_source;
      if ((is_other_weights || is_other_adapter || std::ranges::count(unreplaced, name) > 0) &&
          std::ranges::count(rivals, name) == 0)
        rivals.push_back(name);
    }
    return rivals;
  }

  // A configuration or tokenizer replaces another model's, but not some other program's file.
  bool may_replace_unlisted(Store& files) const override {
    if (is_adapter()) return is_old_of_own_format();
    return (!old_names().empty() && entry_point(old_names()[0]) != EntryPoint::no) ||
           is_model_config(files, final_path(kConfig));
  }

  // Chooses the assets to copy or make, and refuses weights that from_pretrained() would not find.
  void examine(Store& files, const std::vector<std::string>& staying) override {
    if (!request.source.empty()) source_folder_ = assets_beside(files, request.source);
    assets_folder_ = request.model.assets.empty() ? source_folder_ : request.model.assets;
    if (!assets_folder_.empty()) assets_ = list_assets(files, assets_folder_);
    made_ = request.model.own_assets;
    if (is_adapter()) {
      // Beside a config.json, an adapter would be taken for a whole model.
      std::erase_if(assets_,
                    [](const auto& name) { return kind_of_asset(name) == AssetKind::model; });
      // Replacing a model by its adapter would lose the only weights that the adapter is good for.
      if (!is_old_of_own_format()) refuse_beside(old_names());
    }
    // A live model that is no longer quantised has no use for the settings of its base.
    if (made_.contains(kConfig)) {
      made_[kConfig] = config_with_changes(request, tensors_, made_[kConfig], true);
      if (!is_quantized(made_[kConfig])) std::erase_if(assets_, is_quantizer_config);
    }
    for (const std::string& name : assets_) {
      if (!made_.contains(name))
        require_whole_asset(files, path_inside(assets_folder_, name, assets_folder_));
    }
    refuse_stale_assets(files, with_templates(files, request.path, staying));
    if (is_adapter()) return;
    std::ranges::move(megatron::warnings_about_run(request.catalog.surroundings.arguments),
                      std::back_inserter(notes));
    if (is_old_config_outdated(files, staying)) return replace_old_config(files, staying);
    fit_config(files, staying);
    std::erase_if(assets_, [&](const std::string& name) { return made_.contains(name); });
    if (made_.contains(kConfig) || std::ranges::binary_search(assets_, kConfig) ||
        std::ranges::binary_search(staying, kConfig)) {
      // Adapters alone, beside a model's configuration, would be taken for that model.
      if (std::ranges::any_of(tensors_, [](const NamedEntry& tensor) {
            return tensor.name.find(".lora_") != std::string::npos;
          })) {
        refuse_adapters(request, tensors_, "base_model.model.");
      }
      return;
    }
    make_config();
  }

  // From what the source checkpoint itself says of its model.
  megatron::MadeConfig config_of_source() const {
    const Surroundings& source = request.catalog.surroundings;
    if (!source.config.empty() || source.arguments.empty()) return {source.config};
    return megatron::make_model_config(source.arguments, tensors_);
  }

  // One that agrees with the source's arguments stays, since it may have what they lack, such as
  // the ids of special tokens.
  bool is_old_config_outdated(Store& files, const std::vector<std::string>& staying) const {
    if (made_.contains(kConfig) || std::ranges::binary_search(assets_, kConfig) ||
        !std::ranges::binary_search(staying, kConfig))
      return false;
    const std::string own = config_of_source().text;
    if (own.empty() || !is_model_config(files, final_path(kConfig))) return false;
    return !request.catalog.surroundings.config.empty() ||
           !megatron::says_all_of(text_of(files, request.path, kConfig), own, tensors_);
  }

  void replace_old_config(Store& files, const std::vector<std::string>& staying) {
    make_config();
    const std::string& config = made_.at(kConfig);
    const bool is_other_model = config_text(config, "model_type") !=
                                config_text(text_of(files, request.path, kConfig), "model_type");
    refuse_beside(names_where(staying, [&](std::string_view name) {
      if (name == kConfig || std::ranges::binary_search(assets_, name)) return false;
      return is_other_model ? is_asset(name) : is_quantizer_config(name) && !is_quantized(config);
    }));
  }

  // Megatron's checkpoints have no config.json of their own that was written with the weights.
  void refuse_contradiction(const std::string& config, std::string_view origin) const {
    const Surroundings& source = request.catalog.surroundings;
    if (request.model.whole_snapshot || (source.arguments.empty() && source.config.empty())) return;
    const std::string fault = megatron::contradiction(
        config, source.arguments,
        source.config.empty() ? "" : config_with_changes(request, tensors_, source.config, true),
        tensors_);
    if (fault.empty()) return;
    fail<UsageError>(
        "{}: the config.json {} describes another model: {}. Give this model's own with {}, or "
        "write the two together all the same with {}",
        printable(request.path), origin, fault, assets_option(), whole_snapshot_option());
  }

  // The user's choice of assets settles what the arguments leave open. An earlier export does not.
  void refuse_doubtful_old_config() const {
    const std::string doubt =
        megatron::open_question(request.catalog.surroundings.arguments, tensors_);
    if (doubt.empty() || request.model.whole_snapshot) return;
    fail<UsageError>(
        "{}: holds a config.json that may be another model's: in Megatron's arguments, {}. Name "
        "the folder with the right one, which may be this, with {}",
        printable(request.path), doubt, assets_option());
  }

  void make_config() {
    const Surroundings& source = request.catalog.surroundings;
    const megatron::MadeConfig made = config_of_source();
    if (made.is_beyond_transformers) {
      return notes.push_back(
          "no config.json is written, so from_pretrained() will fail. It would compute another "
          "model than Megatron's arguments describe: " +
          made.obstacle);
    }
    if (made.text.empty()) {
      // from_pretrained() fails without one, so nobody who misses this gets a wrong model.
      return notes.push_back(fmt::format(
          "there is no config.json to carry along, and from_pretrained() needs one; {} names a "
          "folder that has it{}{}",
          assets_option(),
          made.obstacle.empty() ? "" : ". None can be made from Megatron's arguments: ",
          made.obstacle));
    }
    if (source.config.empty()) {
      notes.emplace_back(
          "config.json is made from Megatron's arguments, which have no tokenizer, and no ids of "
          "special tokens");
    }
    const std::string config =
        config_with_changes(request, tensors_, made.text, /*is_from_elsewhere=*/true);
    if (!source.config.empty()) refuse_contradiction(config, "that the source keeps");
    const std::optional<DType> stated = stated_dtype(config);
    const std::optional<DType> better = stated ? better_dtype(tensors_, *stated) : std::nullopt;
    made_[kConfig] = better ? config_with_dtype(config, *better) : config;
  }

  // Transformers would read what is left of another model's tokenizer, or its generation settings,
  // together with the new files. What lies beside unchanged ones has been put there for this model.
  void refuse_stale_assets(Store& files, const std::vector<std::string>& staying) const {
    std::set<AssetKind> changed;
    for (const std::string& name : assets_) {
      if (made_.contains(name) &&
          files.kind(path_inside(assets_folder_, name, assets_folder_)) == PathKind::missing)
        continue;
      if (!std::ranges::binary_search(staying, name) ||
          text_of(files, assets_folder_, name) != text_of(files, request.path, name)) {
        changed.insert(kind_of_asset(name));
      }
    }
    std::vector<std::string> stale;
    std::ranges::copy_if(staying, std::back_inserter(stale), [&](const std::string& name) {
      return is_asset(name) && changed.contains(kind_of_asset(name)) &&
             !std::ranges::binary_search(assets_, name) && !request.model.own_assets.contains(name);
    });
    refuse_beside(stale);
  }

  // A configuration that is not the live model's own was written for other weights than these.
  void fit_config(Store& files, const std::vector<std::string>& staying) {
    const bool is_copied = std::ranges::binary_search(assets_, kConfig);
    if (made_.contains(kConfig)) return fit_own_config();
    if (!is_copied && !std::ranges::binary_search(staying, kConfig)) return;
    const std::string& folder = is_copied ? assets_folder_ : request.path;
    const std::string given = text_of(files, folder, kConfig);
    const std::string config =
        config_with_changes(request, tensors_, given, !is_same_file(folder, source_folder_));
    if (config != given) made_[kConfig] = config;
    if (is_quantized(given) && !is_quantized(config)) {
      std::erase_if(assets_, is_quantizer_config);
      refuse_beside(names_where(staying, is_quantizer_config));
    }
    std::optional<DType> dtype = request.model.weights_dtype;
    // Many programs keep settings of their own in a config.json.
    if (is_copied || !config_text(config, "model_type").empty()) {
      refuse_hidden_weights(files, folder, config);
      refuse_contradiction(config, "in " + printable(folder));
      if (!is_copied) refuse_doubtful_old_config();
      if (!dtype) dtype = changed_dtype(files, folder, config);
    }
    if (dtype) made_[kConfig] = config_with_dtype(config, *dtype);
  }

  // A live model's own is right, unless a policy changes the weights.
  void fit_own_config() {
    std::string& config = made_[kConfig];
    const auto is_cast = [](const NamedEntry& tensor) {
      return conversion_of(*tensor.entry).stored() != tensor.entry->dtype;
    };
    const std::optional<DType> stated = stated_dtype(config);
    if (!stated || std::ranges::none_of(tensors_, is_cast)) return;
    if (const auto better = better_dtype(tensors_, *stated))
      config = config_with_dtype(config, *better);
  }

  // Names that differ from the source's own are what a policy has asked for.
  void refuse_hidden_weights(Store& files, const std::string& folder,
                             const std::string& config) const {
    if (request.model.whole_snapshot || is_same_file(folder, source_folder_)) return;
    const std::set<std::string> names = weight_names_in(files, folder);
    if (are_named_otherwise(tensors_, names)) {
      fail<UsageError>(
          "{}: names such as {} are unlike those of the weights in {}, such as {}, so "
          "from_pretrained() would not find them. Rename them with a policy, or write them as they "
          "are with {}",
          printable(request.path), quote(tensors_.front().name), printable(folder),
          quote(*names.begin()), whole_snapshot_option());
    }
    const std::string prefix = hiding_prefix(tensors_, names, config);
    if (prefix.empty()) return;
    fail<UsageError>(
        "{}: the names start with {}, unlike those of the weights in {}, so from_pretrained() "
        "would find none of them. {} the rule `strip_prefix: {}`, or write them as they are with "
        "{}",
        printable(request.path), quote(prefix + "."), printable(folder),
        request.source.empty() ? "Save the model that lies under that name, convert with"
                               : "Give a policy with",
        printable(prefix), whole_snapshot_option());
  }

  // from_pretrained() casts the weights to the dtype that the configuration names, if it names one.
  std::optional<DType> changed_dtype(Store& files, const std::string& folder,
                                     const std::string& config) const {
    const std::optional<DType> stated = stated_dtype(config);
    if (!stated) return std::nullopt;
    const std::optional<DType> better = better_dtype(tensors_, *stated);
    // A model that is only written again keeps the configuration that its author gave it.
    if (better && is_same_file(folder, source_folder_) &&
        better_dtype(weights_in(files, folder), *stated) == better)
      return std::nullopt;
    return better;
  }

  void complete(Store& files, const std::vector<std::string>& /*receipts*/) override {
    for (const std::string& name : assets_) {
      if (name.starts_with(kTemplateFolder)) files.make_directories(path_of(kTemplateFolder));
      copy_file(files, path_inside(assets_folder_, name, assets_folder_), path_of(name),
                request.sync);
      if (request.sync && name.starts_with(kTemplateFolder))
        files.sync_directory(path_of(kTemplateFolder));
    }
    for (const auto& [name, text] : made_) write_small_file(files, name, ByteChain(text));
    if (file_count() == 1) return;
    std::int64_t total = 0;
    std::string places;
    for (std::size_t index = 0; index < file_count(); ++index) {
      for (const NamedEntry& tensor : tensors_in(index)) {
        total += size_in_bytes(tensor);
        places +=
            fmt::format("{}\n    {}: \"{}\"", places.empty() ? "" : ",",
                        safetensors::json_string(tensor.name, request.path), file_name(index, {}));
      }
    }
    if (std::ssize(places) > safetensors::kMaxHeaderSize - kIndexFrame) {
      fail<FormatError>("{}: the tensors' names need an index of over {} bytes, which is not read",
                        printable(request.path), safetensors::kMaxHeaderSize);
    }
    write_small_file(
        files, kIndexName,
        ByteChain(fmt::format(
            "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{{}\n  }}\n}}\n",
            total, places)));
  }

  std::vector<NamedEntry> tensors_;
  // Where each file starts in `tensors_`, and then their end.
  std::vector<std::size_t> starts_{0};
  std::string source_folder_;
  std::string assets_folder_;
  // The assets that are copied from that folder, and the text of those that are made.
  std::vector<std::string> assets_;
  std::map<std::string, std::string> made_;
};

}  // namespace

std::unique_ptr<Writer> make_folder_writer(const WriteRequest& request, const Formats& formats) {
  return std::make_unique<HfWriter>(request, formats);
}

}  // namespace shardwright::hf
