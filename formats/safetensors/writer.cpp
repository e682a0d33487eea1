#include <unordered_set>

#include "formats/publication.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/safetensors.h"
#include "formats/safetensors/tree_entry.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

std::vector<NamedEntry> distinctly_named_tensors(const WriteRequest& request) {
  std::vector<NamedEntry> tensors = stored_tensors(request.catalog.root);
  std::unordered_set<std::string_view> names;
  for (const NamedEntry& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      fail<FormatError>("{}: two tensors have the name {}, and safetensors would lose one",
                        printable(request.path), quote(tensor.name));
    }
  }
  return tensors;
}

std::map<std::string, std::string> metadata_of(const WriteRequest& request) {
  std::map<std::string, std::string> metadata = request.catalog.metadata;
  metadata.emplace("format", "pt");
  const std::string key(safetensors::kTreeKey);
  metadata.erase(key);
  if (auto tree = safetensors::encode_tree_entry(request.catalog.root, request.path)) {
    metadata[key] = std::move(*tree);
  }
  return metadata;
}

// The header keeps the tree's order. The data has the widest elements first, which aligns them all.
FileLayout lay_out(const WriteRequest& request, const std::string& path) {
  const std::vector<NamedEntry> tensors = distinctly_named_tensors(request);
  safetensors::Header header{.metadata = metadata_of(request)};
  std::map<std::int64_t, std::vector<std::size_t>, std::greater<>> by_width;
  for (const NamedEntry& tensor : tensors) {
    by_width[size_of(tensor.entry->dtype)].push_back(header.tensors.size());
    header.tensors.push_back({tensor.name, tensor.entry->dtype, tensor.entry->shape});
  }
  FileLayout layout{.path = path};
  for (const auto& [width, numbers] : by_width) {
    Region region{.offset = layout.size};
    for (const std::size_t i : numbers) {
      safetensors::TensorRecord& record = header.tensors[i];
      record.begin = layout.size;
      if (__builtin_add_overflow(record.begin, numel(record.shape) * width, &record.end)) {
        fail<FormatError>("{}: the tensors are too large for a file", printable(request.path));
      }
      layout.size = record.end;
      if (record.end > record.begin) {
        region.slots.push_back({tensors[i].entry, Box::whole(record.shape)});
      }
    }
    if (!region.slots.empty()) layout.regions.push_back(std::move(region));
  }
  layout.literals.push_back({0, safetensors::encode_header(header, request.path)});
  const std::int64_t data_offset = std::ssize(layout.literals[0].bytes);
  for (Region& region : layout.regions) region.offset += data_offset;
  layout.size += data_offset;
  return layout;
}

class SafetensorsWriter final : public Writer {
 public:
  explicit SafetensorsWriter(const WriteRequest& request)
      : request_(request),
        publication_(request, parent_directory(request.path), request.path),
        layout_(lay_out(request, publication_.temporary_path())) {}

  bool is_sharded() const override { return false; }
  std::size_t file_count() const override { return 1; }
  FileLayout file(std::size_t /*index*/) const override { return layout_; }

  void prepare(FileSystem& files) override {
    const PathKind kind = files.kind(request_.path);
    if (kind == PathKind::directory || kind == PathKind::other || request_.path.ends_with('/')) {
      fail<UsageError>("{}: safetensors is one file, and this is not the path of a regular file",
                       printable(request_.path));
    }
    if (kind == PathKind::file && !request_.overwrite) publication_.refuse_existing();
    publication_.begin(files);
  }

  void commit(FileSystem& files, const std::vector<std::string>& /*receipts*/) override {
    publication_.publish(files);
  }

  void abandon(FileSystem& files) noexcept override { publication_.abandon(files); }

 private:
  const WriteRequest& request_;
  Publication publication_;
  FileLayout layout_;
};

}  // namespace

std::unique_ptr<Writer> make_safetensors_writer(const WriteRequest& request) {
  return std::make_unique<SafetensorsWriter>(request);
}

}  // namespace shardwright
