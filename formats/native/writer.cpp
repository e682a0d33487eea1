#include <algorithm>
#include "formats/common/publish/publication.h"
#include "formats/common/publish/replacement.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/recognize/recognize.h"
#include "formats/hdf5/skeleton.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/native/view.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/sharding_table.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace native {
namespace {

std::string reserved_name(std::string_view name) {
  return fmt::format("{}/{}", kReservedGroup, name);
}

// The tensors of a request, numbered in the order of the tree, and the tree over those numbers.
struct Contents {
  explicit Contents(const WriteRequest& request) {
    if (request.shards < 1 || request.shards > limits::kRanks) {
      fail<UsageError>("{}: a checkpoint has 1 to {} shards, not {}", printable(request.path),
                       limits::kRanks, request.shards);
    }
    tree = encode_tree(request.catalog.root,
                       [&](const Value& tensor) { return number(request, tensor); });
  }

  std::size_t number(const WriteRequest& request, const Value& tensor) {
    const auto* stored = tensor.get_if<StoredTensor>();
    if (stored == nullptr || !request.shardings.contains(stored->entry().get())) {
      fail<UsageError>("{}: a {} that is a dict's key or attribute cannot be written",
                       printable(request.path), repr(tensor));
    }
    const EntryPtr& entry = stored->entry();
    const auto [known, added] = numbers.emplace(entry.get(), entries.size());
    if (added) {
      entries.push_back(entry);
      rows.push_back({entry->dtype, entry->shape, entry->role,
                      sharding_number(request.shardings.at(entry.get()))});
    }
    return known->second;
  }

  std::size_t sharding_number(const Sharding& sharding) {
    // Encoding a mesh takes as long as it has ranks, and neighbours usually share theirs.
    if (!rows.empty() && shardings[rows.back().sharding] == sharding) return rows.back().sharding;
    const std::size_t found = sharding_table.add(sharding);
    if (found == shardings.size()) shardings.push_back(sharding);
    return found;
  }

  std::vector<EntryPtr> entries;
  std::unordered_map<const Entry*, std::size_t> numbers;
  std::vector<TensorRow> rows;
  ShardingTable sharding_table;
  std::vector<Sharding> shardings;
  ByteChain tree;
};

// Data files have the id of their write in their names, so they grow in place, beside those of the
// checkpoint that they replace. Renaming the new index over the old one is then the whole commit.
class NativeWriter final : public Writer {
 public:
  NativeWriter(const WriteRequest& request, const Formats& formats)
      : request_(request),
        formats_(formats),
        contents_(request),
        arrangement_(contents_.rows, contents_.shardings, request.shards),
        publication_(request, formats, request.path, path_of(kIndexName)) {
    if (const auto fault = arrangement_.find_fault()) {
      fail<UsageError>("{}: cannot be sharded in this way: {}", printable(request.path), *fault);
    }
  }

  bool is_sharded() const override { return true; }
  std::size_t file_count() const override { return request_.shards; }

  // A shard that holds nothing has a layout of size 0, which stands for no file.
  FileLayout file(std::size_t shard) const override {
    std::map<DType, Region> regions;
    FileRow row;
    std::int64_t payload = 0;
    for (PlacedBox& item : arrangement_.contents(shard)) {
      const EntryPtr& entry = contents_.entries[item.tensor];
      const std::int64_t size = numel(item.part.box.shape) * size_of(entry->dtype);
      row[entry->dtype].size += size;
      payload += size;
      regions[entry->dtype].slots.push_back({entry, std::move(item.part.box)});
    }
    FileLayout layout{.path = data_path(shard)};
    if (!row.empty()) layout = build_data_file(layout.path, payload, row);
    for (auto& [dtype, region] : regions) {
      region.offset = row[dtype].offset;
      region.checksum = checksum_of(row[dtype], request_.id, shard, kBlockSize);
      layout.regions.push_back(std::move(region));
    }
    BinaryWriter receipt;
    encode_file_row(row, receipt);
    layout.receipt = receipt.take();
    return layout;
  }

  std::string directory() const override { return request_.path; }

  void prepare(Store& files) override {
    permissions_ = narrowest_permissions(files, request_.path, examine_destination(files));
    preparation.is_private = permissions_ && permissions_->is_private();
    publication_.begin(files);
  }

  void commit(Store& files, const std::vector<std::string>& receipts) override {
    std::vector<FileRow> rows;
    for (std::size_t shard = 0; shard < file_count(); ++shard) {
      BinaryReader receipt(receipts.at(shard));
      rows.push_back(decode_file_row(receipt));
    }
    write_file(files, build_index(rows), preparation.is_private, request_.sync);
    std::optional<DirectoryLock> lock(std::in_place, files, request_.path);
    const std::vector<std::string> replaced = reexamine_destination(files, *lock);
    require_data_files(files, rows);
    for (std::size_t shard = 0; permissions_ && shard < rows.size(); ++shard) {
      if (!rows[shard].empty()) files.set_permissions(data_path(shard), *permissions_);
    }
    publish(files, request_.keeps_replaced_files ? std::vector<std::string>() : replaced, lock);
  }

  void abandon(Store& files) noexcept override {
    std::vector<std::string> paths;
    for (std::size_t shard = 0; shard < file_count(); ++shard) paths.push_back(data_path(shard));
    publication_.abandon(files, paths);
  }

 private:
  // Returns the names of the checkpoint that is to be replaced, or refuses the destination.
  std::vector<std::string> examine_destination(Store& files) const {
    std::unique_ptr<DirectoryLock> lock = publication_.lock_destination(files);
    if (!lock) return {};
    const Directory destination{files, request_.path, settled_names(formats_, files, *lock)};
    lock.reset();
    std::vector<std::string> data_files = names_where(destination.names, is_data_file_name);
    if (request_.resumed) std::erase_if(data_files, [&](auto& name) { return has_own_id(name); });
    refuse_own_id(data_files);
    // Beside data files, even an index that is too damaged to be recognised is one of ours.
    if (destination.has(kIndexName) &&
        (!data_files.empty() || is_native_index(*destination.open(kIndexName)))) {
      publication_.require_replaceable(files);
      std::vector<std::string> old = find_native_checkpoint(destination).names;
      refuse_own_id(old);
      return old;
    }
    std::vector<std::string> foreign = without_bookkeeping(destination.names);
    std::erase_if(foreign, is_data_file_name);
    refuse_other_format(formats_.checkpoint_names(foreign));
    refuse_other_format(
        names_where(foreign, [&](auto name) { return formats_.is_data_file(name); }));
    publication_.require_empty(foreign);
    if (const std::vector<SavedStep> steps = steps_among(foreign); !steps.empty()) {
      fail<UsageError>("{}: is a run folder, with {}; write to a new path",
                       printable(request_.path), quote(steps.back().name));
    }
    return {};
  }

  // Another job may have saved here since. Files that a user has put here meanwhile, such as a
  // generator's state, are no reason to refuse. Returns the names of the data files to replace.
  std::vector<std::string> reexamine_destination(Store& files, const DirectoryLock& lock) const {
    const Directory destination{files, request_.path, settled_names(formats_, files, lock)};
    if (destination.has(kIndexName)) {
      publication_.require_replaceable(files);
      return names_where(find_native_checkpoint(destination).names, is_data_file_name);
    }
    for (const CheckpointFiles& other : formats_.indexed_checkpoints(destination))
      refuse_other_format(other.names);
    refuse_other_format(names_where(destination.names, [&](std::string_view name) {
      return formats_.entry_point(name) == EntryPoint::index;
    }));
    return {};
  }

  bool has_own_id(const std::string& name) const {
    return name.find(id_text(request_.id)) != name.npos;
  }

  void refuse_own_id(const std::vector<std::string>& names) const {
    for (const std::string& name : names) {
      if (!has_own_id(name)) continue;
      fail<UsageError>("{}: already has {}, with the id of this write", printable(request_.path),
                       quote(name));
    }
  }

  void refuse_other_format(const std::vector<std::string>& names) const {
    if (names.empty()) return;
    fail<UsageError>("{}: holds a checkpoint of another format ({}), which is never overwritten",
                     printable(request_.path), list_briefly(names));
  }

  // The old data files are noted first, so that the next write removes them if this one dies.
  void publish(Store& files, std::vector<std::string> replaced,
               std::optional<DirectoryLock>& lock) {
    if (!replaced.empty())
      Replacement{.data_files = replaced}.store(files, publication_.hidden(), /*sync=*/false);
    lock->require_held();
    publication_.publish(files);
    lock.reset();
    for (std::string& name : replaced) name = path_of(name);
    publication_.finish(files, replaced);
  }

  std::string path_of(std::string_view name) const {
    return path_inside(request_.path, name, request_.path);
  }
  std::string data_path(std::size_t shard) const {
    return path_of(data_file_name(request_.id, shard));
  }

  // Takes the sizes from `row` and fills in its offsets.
  static FileLayout build_data_file(const std::string& path, std::int64_t payload, FileRow& row) {
    hdf5::Skeleton skeleton(path, payload + payload / kBlockSize * size_of(DType::uint32));
    skeleton.add_group(kReservedGroup);
    for (auto& [dtype, dataset] : row) {
      const std::string name(to_string(dtype));
      dataset.offset = skeleton.add_flat(name, dtype, dataset.size / size_of(dtype));
      dataset.checksums_offset = skeleton.add_flat(reserved_name(name + ".crc32"), DType::uint32,
                                                   (dataset.size + kBlockSize - 1) / kBlockSize);
    }
    return skeleton.finish();
  }

  FileLayout build_index(const std::vector<FileRow>& rows) const {
    ByteChain tables = encode_tables({.id = request_.id,
                                      .files = rows,
                                      .shardings = contents_.shardings,
                                      .tensors = contents_.rows,
                                      .metadata = request_.catalog.metadata},
                                     contents_.tree);
    hdf5::Skeleton skeleton(path_of(kIndexName), tables.size());
    skeleton.add_group(kReservedGroup);
    const std::int64_t offset =
        skeleton.add_flat(reserved_name(kTablesName), DType::uint8, tables.size());
    add_view(skeleton, request_.catalog.root, contents_.numbers, arrangement_, rows, request_.id);
    FileLayout layout = skeleton.finish();
    layout.path = publication_.temporary_path();
    layout.place(offset, std::move(tables));
    return layout;
  }

  // Ranks may have written to directories of their own, or another write may have tidied up here.
  void require_data_files(Store& files, const std::vector<FileRow>& rows) const {
    for (std::size_t shard = 0; shard < rows.size(); ++shard) {
      if (!rows[shard].empty() && files.kind(data_path(shard)) != PathKind::file) {
        fail<IoError>(
            "{}: was written but is not there: either the ranks do not share this directory, or "
            "another job writes to it",
            printable(data_path(shard)));
      }
    }
  }

  const WriteRequest& request_;
  const Formats& formats_;
  Contents contents_;
  Arrangement arrangement_;
  Publication publication_;
  /// Those of the checkpoint that is replaced.
  std::optional<Permissions> permissions_;
};

}  // namespace
}  // namespace native

std::unique_ptr<Writer> make_native_writer(const WriteRequest& request, const Formats& formats) {
  return std::make_unique<native::NativeWriter>(request, formats);
}

}  // namespace shardwright
