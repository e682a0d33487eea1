#include "formats/safetensors/safetensors.h"
#include "formats/safetensors/tree_entry.h"

namespace shardwright::safetensors {

// The header keeps the tree's order. The data has the widest elements first, which aligns them all.
FileLayout lay_out(std::span<const NamedEntry> tensors, const WriteRequest& request,
                   bool is_first) {
  Header header;
  if (is_first) header.metadata = request.catalog.metadata;
  header.metadata.emplace("format", "pt");
  header.metadata.erase(std::string(kTreeKey));
  std::map<std::int64_t, std::vector<std::size_t>, std::greater<>> by_width;
  for (const NamedEntry& tensor : tensors) {
    by_width[size_of(tensor.entry->dtype)].push_back(header.tensors.size());
    header.tensors.push_back({tensor.name, tensor.entry->dtype, tensor.entry->shape});
  }
  FileLayout layout;
  for (const auto& [width, numbers] : by_width) {
    Region region{.offset = layout.size};
    for (const std::size_t i : numbers) {
      TensorRecord& record = header.tensors[i];
      record.begin = layout.skip(numel(record.shape) * width);
      record.end = layout.size;
      if (record.end > record.begin) {
        region.slots.push_back({tensors[i].entry, Box::whole(record.shape)});
      }
    }
    if (!region.slots.empty()) layout.regions.push_back(std::move(region));
  }
  ByteChain encoded = encode_header(
      header, is_first ? encode_tree_entry(request.catalog.root, request.path) : ByteChain(),
      request.path);
  const std::int64_t data_offset = encoded.size();
  layout.place(0, std::move(encoded));
  for (Region& region : layout.regions) region.offset += data_offset;
  layout.skip(data_offset);
  return layout;
}

}  // namespace shardwright::safetensors
