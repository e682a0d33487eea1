// A model folder as Transformers' save_pretrained() leaves it.
#include <algorithm>
#include <array>

#include "formats/directory_writer.h"
#include "formats/foreign_writers.h"
#include "formats/recognize.h"
#include "formats/safetensors/assets.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/layout_writer.h"
#include "shard/fail.h"

namespace shardwright {
namespace safetensors {
namespace {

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

// from_pretrained() would only warn of names that it does not know, and go on with random weights.
void refuse_snapshot(const WriteRequest& request) {
  const std::string sign = request.whole_snapshot ? "" : sign_of_snapshot(request.catalog.root);
  if (sign.empty()) return;
  fail<UsageError>(
      "{}: the state is a training snapshot, which holds {}, but hf is for a model's weights. Pick "
      "them with --select NAME, or write everything with --whole-snapshot",
      printable(request.path), quote(sign));
}

std::int64_t size_in_bytes(const NamedEntry& tensor) {
  return numel(tensor.entry->shape) * size_of(tensor.entry->dtype);
}

class HfWriter final : public DirectoryWriter {
 public:
  explicit HfWriter(const WriteRequest& request)
      : DirectoryWriter(request), tensors_(distinctly_named_tensors(request)) {
    refuse_snapshot(request);
    if (request.max_shard_size < 1)
      fail<UsageError>("the largest size of a shard must be above zero");
    std::int64_t filled = 0;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const std::int64_t size = size_in_bytes(tensors_[i]);
      if (filled > 0 && size > request.max_shard_size - filled) {
        starts_.push_back(i);
        filled = 0;
      }
      filled += size;
    }
    starts_.push_back(tensors_.size());
  }

  bool is_sharded() const override { return false; }
  std::size_t file_count() const override { return starts_.size() - 1; }
  std::vector<std::string> warnings() const override { return warnings_; }

  // The first file has the state tree and the source's metadata.
  FileLayout file(std::size_t index) const override {
    FileLayout layout = lay_out(
        tensors_in(index),
        index == 0 ? metadata_of(request) : std::map<std::string, std::string>{{"format", "pt"}},
        request.path);
    layout.path = path_of(file_name(index, {}));
    return layout;
  }

 private:
  std::span<const NamedEntry> tensors_in(std::size_t index) const {
    return std::span(tensors_).subspan(starts_[index], starts_[index + 1] - starts_[index]);
  }

  std::string file_name(std::size_t index, const std::string& /*receipt*/) const override {
    return file_count() == 1
               ? "model.safetensors"
               : fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, file_count());
  }

  void examine(FileSystem& files, const std::vector<std::string>& staying) override {
    assets_folder_ = !request.assets.empty() || request.source.empty()
                         ? request.assets
                         : assets_beside(files, request.source);
    if (!assets_folder_.empty()) assets_ = list_assets(files, assets_folder_);
    std::vector<std::string> stale;
    std::ranges::copy_if(staying, std::back_inserter(stale), [&](const std::string& name) {
      return is_asset(name) && !std::ranges::binary_search(assets_, name);
    });
    if (!assets_.empty() && !stale.empty()) {
      warnings_.push_back(fmt::format("these files of the old model stay beside the new one's: {}",
                                      list_briefly(stale)));
    }
    if (std::ranges::binary_search(assets_, "config.json") ||
        std::ranges::binary_search(staying, "config.json"))
      return;
    warnings_.emplace_back(
        "there is no config.json to carry along, and from_pretrained() needs one; --assets names a "
        "folder that has it");
  }

  void complete(FileSystem& files, const std::vector<std::string>& /*receipts*/) override {
    for (const std::string& name : assets_)
      copy_file(files, path_inside(assets_folder_, name, assets_folder_), path_of(name),
                request.sync);
    if (file_count() == 1) return;
    std::int64_t total = 0;
    std::string places;
    for (std::size_t index = 0; index < file_count(); ++index) {
      for (const NamedEntry& tensor : tensors_in(index)) {
        total += size_in_bytes(tensor);
        places += fmt::format("{}\n    {}: \"{}\"", places.empty() ? "" : ",",
                              json_string(tensor.name, request.path), file_name(index, {}));
      }
    }
    write_small_file(
        files, "model.safetensors.index.json",
        fmt::format(
            "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{{}\n  }}\n}}\n",
            total, places));
  }

  std::vector<NamedEntry> tensors_;
  std::vector<std::size_t> starts_{0};
  std::string assets_folder_;
  std::vector<std::string> assets_;
  std::vector<std::string> warnings_;
};

}  // namespace
}  // namespace safetensors

std::unique_ptr<Writer> make_hf_writer(const WriteRequest& request) {
  return std::make_unique<safetensors::HfWriter>(request);
}

}  // namespace shardwright
