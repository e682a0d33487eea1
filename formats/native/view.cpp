#include "formats/native/view.h"

#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::native {
namespace {

// HDF5 keeps a link in a message of under 64 KiB.
constexpr std::size_t kMaxLinkSize = 4096;

// A leading dot is escaped since "." means the group itself and the reserved group starts with one.
std::string link_name(std::string_view name) {
  if (name.empty()) return "%";
  std::string link;
  for (const char c : name) {
    if (c == '%' || c == '/' || c == '\0' || (c == '.' && link.empty())) {
      link += fmt::format("%{:02X}", static_cast<int>(c));
    } else {
      link += c;
    }
  }
  return link;
}

// The links of each tensor by its number. A name that two tensors have is left out.
std::map<std::size_t, std::vector<std::string>> choose_links(
    const Value& root, const std::unordered_map<const Entry*, std::size_t>& numbers) {
  std::map<std::string, const Entry*> entries;
  for (const NamedEntry& tensor : stored_tensors(root)) {
    const auto known = entries.emplace(link_name(tensor.name), tensor.entry.get()).first;
    if (known->second != tensor.entry.get()) known->second = nullptr;
  }
  std::map<std::size_t, std::vector<std::string>> links;
  for (const auto& [link, entry] : entries) {
    if (entry != nullptr && link.size() <= kMaxLinkSize &&
        entry->shape.size() <= hdf5::Skeleton::kMaxDimensions) {
      links[numbers.at(entry)].push_back(link);
    }
  }
  return links;
}

bool is_small_enough(const Arrangement& arrangement) {
  std::size_t pieces = 0;
  for (std::size_t i = 0; i < arrangement.tensors().size() && pieces <= kMaxViewPieces; ++i) {
    const Box whole = Box::whole(arrangement.tensors()[i].shape);
    pieces += std::max<std::size_t>(1, arrangement.overlapping(i, whole).size());
  }
  return pieces <= kMaxViewPieces;
}

}  // namespace

void add_view(hdf5::Skeleton& index, const Value& root,
              const std::unordered_map<const Entry*, std::size_t>& numbers,
              const Arrangement& arrangement, const std::vector<FileRow>& files, std::uint64_t id) {
  if (!is_small_enough(arrangement)) return;
  std::vector<std::vector<hdf5::Mapping>> mappings(arrangement.tensors().size());
  for (std::size_t shard = 0; shard < files.size(); ++shard) {
    if (files[shard].empty()) continue;
    for (PlacedBox& item : arrangement.contents(shard)) {
      const DType dtype = arrangement.tensors()[item.tensor].dtype;
      mappings[item.tensor].push_back(
          {std::move(item.part.box), data_file_name(id, shard), std::string(to_string(dtype)),
           files[shard].at(dtype).size / size_of(dtype), item.offset / size_of(dtype)});
    }
  }
  for (const auto& [tensor, links] : choose_links(root, numbers)) {
    const TensorRow& row = arrangement.tensors()[tensor];
    index.add_virtual(links[0], row.dtype, row.shape, mappings[tensor]);
    for (const std::string& tied : std::span(links).subspan(1)) index.add_hard_link(tied, links[0]);
  }
}

}  // namespace shardwright::native
