#include "formats/megatron/torch_dist_writer.h"

#include "formats/common/json/json.h"
#include "formats/dcp/dcp.h"
#include "formats/dcp/metadata_writer.h"
#include "formats/megatron/megatron.h"
#include "formats/torch/archive_writer.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/views.h"

namespace shardwright::megatron {
namespace {

constexpr std::int64_t kUsualFileSize = std::int64_t{4} << 30;
constexpr const char* kConfigName = "config.json";

std::int64_t size_of_part(const KeyedTensor::Part& part) {
  return numel(part.entry->shape) * size_of(part.entry->dtype);
}

Shape followed_by(Shape first, const Shape& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

// Where a part lies in its stacked tensor.
Box box_of(const KeyedTensor::Part& part) {
  const Shape& shape = part.entry->shape;
  return {followed_by(part.index, Shape(shape.size(), 0)),
          followed_by(Shape(part.index.size(), 1), shape)};
}

// The slot keeps the model's own entry, by which the ranks know who holds it.
void append_chunk(const KeyedTensor::Part& part, FileLayout& layout) {
  const Shape shape = box_of(part).shape;
  pickle::Pickler pickler;
  torch_save::write_tensor(pickler, part.entry->dtype, shape, Role::plain,
                           {0, numel(shape), 0, row_major_strides(shape)}, torch_save::Style::zip);
  ZipWriter zip(layout);
  torch_save::add_structure(zip, pickler.finish(), {});
  zip.add(torch_save::storage_record(0), Slot{part.entry, Box::whole(part.entry->shape)});
  zip.finish();
}

void append_saved(const Value& value, FileLayout& layout) {
  torch_save::Archive archive;
  archive.add_tree(value);
  archive.lay_out(layout);
}

}  // namespace

TorchDistWriter::TorchDistWriter(const WriteRequest& model, const WriteRequest& place,
                                 const Formats& formats)
    : DirectoryWriter(place, formats), model_(model), keys_(torch_dist_keys(model)) {
  notes = keys_.warnings;
  std::int64_t total = 0;
  for (std::size_t tensor = 0; tensor < keys_.tensors.size(); ++tensor) {
    for (const KeyedTensor::Part& part : keys_.tensors[tensor].parts) {
      chunks_.push_back({tensor, &part});
      total += size_of_part(part);
    }
  }
  // Each shard gets as many files, so that ranks which write only their own have equal work.
  const std::int64_t files = model.shards * (total / model.shards / kUsualFileSize + 1);
  std::int64_t filled = 0;
  for (std::size_t i = 0; i < chunks_.size(); filled += size_of_part(*chunks_[i++].part)) {
    if (std::ssize(starts_) < files && filled >= total / files * std::ssize(starts_))
      starts_.push_back(i);
  }
  starts_.push_back(chunks_.size());
}

// The receipt has the end of each item in the file.
FileLayout TorchDistWriter::lay_out(std::size_t index, std::uint64_t generation) const {
  FileLayout layout{.path = path_of(dcp::data_file_name(index, generation))};
  BinaryWriter receipt;
  const bool has_tensors = index + 1 < starts_.size();
  const std::size_t count =
      has_tensors ? starts_[index + 1] - starts_[index] : keys_.extra_states.size();
  for (std::size_t i = 0; i < count; ++i) {
    // Megatron's own layers save None, and Transformer Engine's take that for no state.
    has_tensors ? append_chunk(*chunks_[starts_[index] + i].part, layout)
                : append_saved(List{Value()}, layout);
    receipt.integer(layout.size);
  }
  layout.receipt = receipt.take();
  return layout;
}

std::string TorchDistWriter::index_name() const { return dcp::kMetadataName; }

std::string TorchDistWriter::file_name(std::size_t index, const std::string& receipt) const {
  return receipt.empty() ? "" : dcp::data_file_name(index, preparation.generation);
}

CheckpointFiles TorchDistWriter::find_own(const Directory& destination) const {
  return find_dcp_checkpoint(destination);
}

void TorchDistWriter::examine(Store& files, const std::vector<std::string>& staying) {
  refuse_beside(names_where(staying, [](auto name) { return name.starts_with("mp_rank_"); }));
  if (files.kind(request.path) == PathKind::directory)
    preparation.generation = dcp::next_generation(files.list(request.path));
  config_ = find_config(files);
  require_still_there(files, model_.catalog.surroundings.opened_by);
  require_described_model(model_, keys_, config_);
}

// It is kept for the way back. Megatron itself takes the model's sizes from its command line.
std::string TorchDistWriter::find_config(Store& files) const {
  const auto& own = model_.model.own_assets;
  if (own.contains(kConfigName)) return own.at(kConfigName);
  for (const std::string& folder : {model_.model.assets, model_.catalog.surroundings.folder}) {
    if (folder.empty()) continue;
    const std::string path = path_inside(folder, kConfigName, folder);
    if (files.kind(path) != PathKind::file) continue;
    const auto file = files.open(path);
    std::string text = file->read_string(0, std::min(file->size(), kLargestJsonState));
    // Many programs keep settings of their own in a config.json.
    if (text.find("\"model_type\"") == text.npos) continue;
    read_json_state(*file);  // What is not JSON would make the result unreadable.
    return text;
  }
  return model_.catalog.surroundings.config;
}

// There is no "args", which Megatron would compare with those of the run that starts from here.
Value TorchDistWriter::common_state() const {
  Dict own{{kArgumentsKey, model_.catalog.surroundings.arguments},
           {kSecondKeysKey, keys_.second_keys}};
  if (!config_.empty()) own[kConfigKey] = config_;
  Dict& changes = (own[kChangesKey] = Dict()).as<Dict>();
  for (const auto& [key, value] : model_.catalog.surroundings.changes) changes[key] = value;
  Dict content{{"singleton_local_shards", false}};
  if (!keys_.stacks_layers) content["non_homogeneous_layers"] = true;
  return Dict{{"checkpoint_version", 3.0},
              {"iteration", 0},
              {"content_metadata", std::move(content)},
              {kOwnItem, std::move(own)}};
}

ByteChain TorchDistWriter::metadata(const std::vector<std::string>& receipts) const {
  List forms;
  for (const KeyedTensor& tensor : keys_.tensors) {
    const Entry& part = *tensor.parts[0].entry;
    forms.emplace_back(
        StoredTensor(views::zeros(part.dtype, followed_by(tensor.counts, part.shape))));
  }
  const Value no_tensor;
  std::vector<dcp::FlatItem> items;
  for (std::size_t i = 0; i < forms.size(); ++i)
    items.push_back({keys_.tensors[i].key, {keys_.tensors[i].key}, &forms[i]});
  for (const std::string& key : keys_.extra_states) items.push_back({key, {key}, &no_tensor});

  std::size_t next = 0;
  for (std::size_t index = 0; index < receipts.size(); ++index) {
    std::int64_t begin = 0;
    for (BinaryReader in(receipts[index]); !in.done(); ++next) {
      const std::int64_t end = in.integer();
      const bool is_chunk = next < chunks_.size();
      items.at(is_chunk ? chunks_[next].tensor : forms.size() + next - chunks_.size())
          .places.push_back(
              {index, begin, end - begin, is_chunk ? box_of(*chunks_[next].part) : Box()});
      begin = end;
    }
  }
  return dcp::encode_metadata(items, {}, preparation.generation);
}

// Every version of Megatron looks for common.pt first, though newer ones no longer write it.
void TorchDistWriter::complete(Store& files, const std::vector<std::string>& receipts) {
  FileLayout common{.path = path_of(kCommonName)};
  append_saved(common_state(), common);
  write_file(files, common, preparation.is_private, request.sync);
  write_small_file(files, "metadata.json",
                   ByteChain(R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1, )"
                             R"("common_backend": "torch", "common_backend_version": 1})"));
  write_small_file(files, dcp::kMetadataName, metadata(receipts));
}

}  // namespace shardwright::megatron
