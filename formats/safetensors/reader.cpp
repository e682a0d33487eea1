#include "formats/common/recognize/recognize.h"
#include "formats/safetensors/safetensors.h"
#include "formats/safetensors/tree_entry.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright::safetensors {

OpenedFile::OpenedFile(const File& file) : header(read_header(file)), source(file.as_source()) {
  if (!header.metadata.contains(std::string(kShardingKey))) return;
  // DCP also notes offsets, all zero, in the files of whole tensors that it names model-*.
  bool is_whole = base_name(file.path()).starts_with("model");
  for (const auto& [name, offset] : take_saved_offsets(header, file.path())) {
    is_whole = is_whole && offset == Shape(offset.size(), 0);
  }
  if (!is_whole) {
    fail<FormatError>(
        "{}: this is one rank's shard of a torch.distributed.checkpoint ({}); give the directory "
        "with all the ranks' files",
        printable(file.path()), kShardingKey);
  }
}

EntryPtr Located::entry(Role role) const {
  if (!record->defect.empty()) {
    return make_defective_entry(record->dtype, record->shape, record->defect);
  }
  return make_entry(record->dtype, record->shape,
                    {.source = Source{.file = file->source},
                     .offset = file->header.data_offset + record->begin,
                     .strides = row_major_strides(record->shape, size_of(record->dtype))},
                    role);
}

// A tree entry that no longer fits stays in the metadata, and the names stay flat.
void fill_tree(Catalog& catalog, const std::vector<Located>& tensors, const std::string& path) {
  const auto tree = catalog.metadata.find(std::string(kTreeKey));
  if (tree != catalog.metadata.end()) {
    std::vector<std::string_view> names;
    names.reserve(tensors.size());
    for (const Located& tensor : tensors) names.push_back(tensor.record->name);
    const auto make_tensor = [&](std::size_t i, Role role) { return tensors[i].entry(role); };
    if (auto root =
            decode_tree_entry(tree->second, names, make_tensor, path, catalog.former_ties)) {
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

bool is_safetensors(std::string_view head) {
  constexpr std::size_t kLengthSize = sizeof(std::uint64_t);
  if (head.size() <= kLengthSize) return false;
  const std::string_view json = head.substr(kLengthSize);
  // No text and no torch.save file has the zero bytes that end a length below 4 GiB.
  return BinaryReader(head).fixed<std::uint64_t>() >> 32 == 0 &&
         skip_text_lead(json).starts_with('{');
}

}  // namespace shardwright::safetensors
