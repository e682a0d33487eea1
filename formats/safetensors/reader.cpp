#include <unordered_map>

#include "formats/common/recognize/recognize.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/safetensors.h"
#include "formats/safetensors/tree_entry.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_set.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

using safetensors::Header;
using safetensors::TensorRecord;

struct OpenedFile {
  explicit OpenedFile(const File& file)
      : header(safetensors::read_header(file)), source(file.as_source()) {
    if (!header.metadata.contains(std::string(safetensors::kShardingKey))) return;
    // DCP also notes offsets, all zero, in the files of whole tensors that it names model-*.
    bool is_whole = file.path().substr(file.path().rfind('/') + 1).starts_with("model");
    for (const auto& [name, offset] : safetensors::take_saved_offsets(header, file.path())) {
      is_whole = is_whole && offset == Shape(offset.size(), 0);
    }
    if (!is_whole) {
      fail<FormatError>(
          "{}: this is one rank's shard of a torch.distributed.checkpoint ({}); give the directory "
          "with all the ranks' files",
          printable(file.path()), safetensors::kShardingKey);
    }
  }

  Header header;
  std::shared_ptr<const SourceFile> source;
};

struct Located {
  const OpenedFile* file;
  const TensorRecord* record;

  EntryPtr entry(Role role) const {
    if (!record->defect.empty()) {
      return make_defective_entry(record->dtype, record->shape, record->defect);
    }
    return make_entry(record->dtype, record->shape,
                      {.source = Source{.file = file->source},
                       .offset = file->header.data_offset + record->begin,
                       .strides = row_major_strides(record->shape, size_of(record->dtype))},
                      role);
  }
};

// A tree entry that no longer fits stays in the metadata, and the names stay flat.
void fill_tree(Catalog& catalog, const std::vector<Located>& tensors, const std::string& path) {
  const auto tree = catalog.metadata.find(std::string(safetensors::kTreeKey));
  if (tree != catalog.metadata.end()) {
    std::vector<std::string_view> names;
    names.reserve(tensors.size());
    for (const Located& tensor : tensors) names.push_back(tensor.record->name);
    const auto make_tensor = [&](std::size_t i, Role role) { return tensors[i].entry(role); };
    if (auto root = safetensors::decode_tree_entry(tree->second, names, make_tensor, path,
                                                   catalog.former_ties)) {
      catalog.root = std::move(*root);
      catalog.metadata.erase(tree);
      return;
    }
  }
  Dict flat;
  for (const Located& tensor : tensors) {
    flat[tensor.record->name] = StoredTensor(tensor.entry(Role::plain));
  }
  catalog.root = std::move(flat);
}

OpenedFile open_listed_file(Store& files, const File& index, const std::string& name) {
  const auto file = safetensors::open_listed(files, index, name);
  if (!is_safetensors(read_head(*file))) refuse_unknown_file(*file, "a safetensors file");
  return OpenedFile(*file);
}

}  // namespace

bool is_safetensors(std::string_view head) {
  constexpr std::size_t kLengthSize = sizeof(std::uint64_t);
  if (head.size() <= kLengthSize) return false;
  const std::string_view json = head.substr(kLengthSize);
  // No text and no torch.save file has the zero bytes that end a length below 4 GiB.
  return BinaryReader(head).fixed<std::uint64_t>() >> 32 == 0 &&
         skip_text_lead(json).starts_with('{');
}

Catalog open_safetensors(const File& file) {
  const OpenedFile opened(file);
  std::vector<Located> tensors;
  tensors.reserve(opened.header.tensors.size());
  for (const TensorRecord& record : opened.header.tensors) tensors.push_back({&opened, &record});
  Catalog catalog{.format = "safetensors", .metadata = opened.header.metadata};
  fill_tree(catalog, tensors, file.path());
  return catalog;
}

Catalog open_safetensors_index(Store& files, const File& index) {
  const std::vector<safetensors::WeightPlace> places = safetensors::read_weight_map(index);
  if (!places.empty()) {
    const std::string head = read_head(*safetensors::open_listed(files, index, places[0].file));
    if (!is_safetensors(head) && is_torch_file(head)) return open_torch_index(files, index, places);
  }
  std::unordered_map<std::string_view, std::size_t> positions;
  for (const auto& place : places) positions.emplace(place.tensor, positions.size());

  Catalog catalog{.format = "hf"};
  std::unordered_map<std::string_view, OpenedFile> opened;
  std::vector<Located> tensors(places.size());
  for (const auto& place : places) {
    if (opened.contains(place.file)) continue;
    const OpenedFile& file =
        opened.emplace(place.file, open_listed_file(files, index, place.file)).first->second;
    catalog.metadata.insert(file.header.metadata.begin(), file.header.metadata.end());
    for (const TensorRecord& record : file.header.tensors) {
      const auto position = positions.find(record.name);
      if (position == positions.end() || places[position->second].file != place.file) {
        safetensors::fail_not_listed(index, {record.name, place.file});
      }
      tensors[position->second] = {&file, &record};
    }
  }
  for (std::size_t i = 0; i < places.size(); ++i) {
    if (tensors[i].record == nullptr) safetensors::fail_not_held(index, places[i]);
  }
  fill_tree(catalog, tensors, index.path());
  return catalog;
}

}  // namespace shardwright
