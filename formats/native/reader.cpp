#include <algorithm>
#include <mutex>

#include "formats/hdf5/hdf5_file.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/huge_pages.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace native {
namespace {

// What the entries of one checkpoint share. A shard's offsets are worked out when it is first
// needed, so a rank pays only for the files that it reads.
class OpenedTables {
 public:
  OpenedTables(Tables& tables, std::string index_path)
      : files_(tables),
        arrangement_(std::move(tables.tensors), std::move(tables.shardings), files_.size()),
        id_(tables.id),
        block_size_(tables.block_size),
        index_path_(std::move(index_path)) {
    if (const auto fault = arrangement_.find_fault()) corrupt(*fault);
  }

  const Arrangement& arrangement() const { return arrangement_; }

  StoredView locate(std::size_t tensor, const ShardBox& part) const {
    const Located& located = locate_shard(part.shard);
    const auto place =
        std::partition_point(located.places.begin(), located.places.end(), [&](const Place& other) {
          return other.tensor != tensor ? other.tensor < tensor : other.ordinal < part.ordinal;
        });
    const DType dtype = arrangement_.tensors()[tensor].dtype;
    const DatasetRange& dataset = files_[part.shard].at(dtype);
    return {.source = Source{.file = located.file,
                             .checksum = checksum_of(dataset, id_, part.shard, block_size_)},
            .offset = dataset.offset + place->offset,
            .strides = row_major_strides(part.box.shape, size_of(dtype))};
  }

 private:
  struct Located {
    std::shared_ptr<const SourceFile> file;
    std::vector<Place> places;
  };

  [[noreturn]] void corrupt(std::string_view cause) const {
    fail<FormatError>("{}: corrupt: {}", printable(index_path_), cause);
  }

  const Located& locate_shard(std::size_t shard) const {
    const std::lock_guard lock(mutex_);
    if (const auto found = located_.find(shard); found != located_.end()) return found->second;
    const std::string path =
        path_inside(parent_directory(index_path_), data_file_name(id_, shard), index_path_);
    Located located{std::make_shared<const SourceFile>(SourceFile{path})};
    auto [places, sizes] = arrangement_.places(shard);
    located.places = std::move(places);
    for (const auto& [dtype, size] : sizes) {
      const auto dataset = files_[shard].find(dtype);
      const std::int64_t held = dataset == files_[shard].end() ? 0 : dataset->second.size;
      if (held != size) {
        corrupt(fmt::format("shard {} needs {} bytes of {}, but its dataset has {}", shard, size,
                            to_string(dtype), held));
      }
    }
    return located_[shard] = std::move(located);
  }

  FileRows files_;
  Arrangement arrangement_;
  std::uint64_t id_;
  std::int64_t block_size_;
  std::string index_path_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::size_t, Located> located_;
};

class NativeEntry final : public Entry {
 public:
  NativeEntry(std::shared_ptr<const OpenedTables> tables, std::size_t number, const TensorRow& row)
      : Entry(row.dtype, row.shape, row.role), tables_(std::move(tables)), number_(number) {}

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    for (ShardBox& part : tables_->arrangement().overlapping(number_, box)) {
      StoredView view = tables_->locate(number_, part);
      append_overlap({std::move(part.box), std::move(view)}, dtype, box, destination, pieces);
    }
  }

  std::vector<Box> stored_boxes() const override {
    std::vector<Box> boxes;
    for (ShardBox& part : tables_->arrangement().overlapping(number_, Box::whole(shape))) {
      boxes.push_back(std::move(part.box));
    }
    return boxes;
  }

 private:
  std::shared_ptr<const OpenedTables> tables_;
  std::size_t number_;
};

// `shardings`, unless it is null, gets that of each entry.
Catalog make_catalog(Tables tables, const std::string& path,
                     decltype(WriteRequest::shardings)* shardings = nullptr) {
  const auto opened = std::make_shared<const OpenedTables>(tables, path);
  std::vector<Value> tensors;
  reserve_large(tensors, opened->arrangement().tensors().size());
  for (const TensorRow& row : opened->arrangement().tensors()) {
    const auto entry = std::make_shared<NativeEntry>(opened, tensors.size(), row);
    if (shardings != nullptr)
      shardings->emplace(entry.get(), opened->arrangement().shardings()[row.sharding]);
    tensors.emplace_back(StoredTensor(entry));
  }
  BinaryReader in(tables.tree, path);
  Value root = decode_tree(in, tensors);
  if (!in.done()) in.corrupt("bytes follow the state tree");
  return {.root = std::move(root),
          .format = std::string(kFormatName),
          .metadata = std::move(tables.metadata)};
}

}  // namespace
}  // namespace native

std::optional<std::string> read_native_tables(const File& file) {
  const Hdf5Location found = locate_in_hdf5(file, native::kReservedGroup, native::kTablesName);
  if (!found.has_group) return std::nullopt;
  if (!found.range) {
    fail<FormatError>(
        "{}: this is one data file of a native checkpoint; give the directory that holds all of "
        "them and {}",
        printable(file.path()), native::kIndexName);
  }
  return found.read(file);
}

Catalog open_native_tables(std::string_view bytes, const std::string& path) {
  return native::make_catalog(native::decode_tables(bytes, path), path);
}

Catalog open_shortened_tables(std::string_view bytes, const std::string& path) {
  return native::make_catalog(native::decode_tables(bytes, path, native::TablesForm::shortened),
                              path);
}

WriteRequest request_for_native_copy(std::string_view shortened, const std::string& path) {
  native::Tables tables = native::decode_tables(shortened, path, native::TablesForm::shortened);
  WriteRequest request;
  request.shards = static_cast<int>(std::max(tables.files.size(), tables.file_numbers.size()));
  request.catalog = native::make_catalog(std::move(tables), path, &request.shardings);
  return request;
}

std::map<std::string, std::vector<Checksum>> native_checksums(std::string_view shortened,
                                                              const std::string& path) {
  native::Tables tables = native::decode_tables(shortened, path, native::TablesForm::shortened);
  const native::FileRows rows(tables);
  std::map<std::string, std::vector<Checksum>> by_file;
  for (std::size_t shard = 0; shard < rows.size(); ++shard) {
    for (const auto& [dtype, dataset] : rows[shard]) {
      by_file[native::data_file_name(tables.id, shard)].push_back(
          native::checksum_of(dataset, tables.id, shard, tables.block_size));
    }
  }
  return by_file;
}

}  // namespace shardwright
