// A model folder as Transformers' save_pretrained() leaves it.
#include <algorithm>

#include "formats/common/publish/directory_writer.h"
#include "formats/hf/asset_plan.h"
#include "formats/hf/assets.h"
#include "formats/hf/hf.h"
#include "formats/hf/refusals.h"
#include "formats/safetensors/safetensors.h"
#include "shard/fail.h"

namespace shardwright::hf {
namespace {

constexpr const char* kAdapterWeights = "adapter_model.safetensors";
// More than an index has around its list of tensors.
constexpr std::int64_t kIndexFrame = 256;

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
  bool is_adapter() const { return is_adapter_export(request); }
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
      const bool is_other_adapter = is_adapter() ? name == "adapter_model.bin"
                                                 : name == kAdapterConfigName && !replaces_source;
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
           is_model_config(files, final_path(kConfigName));
  }

  void examine(Store& files, const std::vector<std::string>& staying) override {
    // Replacing a model by its adapter would lose the only weights that the adapter is good for.
    if (is_adapter() && !is_old_of_own_format()) refuse_beside(old_names());
    assets_ = plan_assets_beside(files, staying);
    require_source_unchanged(files);
    std::ranges::copy(assets_.warnings, std::back_inserter(notes));
  }

  // Another model's tokenizer may have come, which is refused as if it had been here first.
  void reexamine(Store& files, const std::vector<std::string>& staying) const override {
    plan_assets_beside(files, staying);
  }

  AssetPlan plan_assets_beside(Store& files, const std::vector<std::string>& staying) const {
    return plan_assets(files, request, tensors_, staying,
                       [this](const auto& names) { refuse_beside(names); });
  }

  // What was read from beside the source belongs to its weights only if they are still there.
  void require_source_unchanged(Store& files) const {
    const Surroundings& source = request.catalog.surroundings;
    if (source.opened_by && !assets_.folder.empty() && is_same_file(assets_.folder, source.folder))
      require_still_there(files, source.opened_by);
  }

  void complete(Store& files, const std::vector<std::string>& /*receipts*/) override {
    for (const std::string& name : assets_.copied) {
      if (name.starts_with(kTemplateFolder)) files.make_directories(path_of(kTemplateFolder));
      copy_file(files, path_inside(assets_.folder, name, assets_.folder), path_of(name),
                request.sync);
      if (request.sync && name.starts_with(kTemplateFolder))
        files.sync_directory(path_of(kTemplateFolder));
    }
    if (!assets_.copied.empty()) require_source_unchanged(files);
    for (const auto& [name, text] : assets_.made) write_small_file(files, name, ByteChain(text));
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
  AssetPlan assets_;
};

}  // namespace

std::unique_ptr<Writer> make_folder_writer(const WriteRequest& request, const Formats& formats) {
  return std::make_unique<HfWriter>(request, formats);
}

}  // namespace shardwright::hf
