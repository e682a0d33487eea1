#include <algorithm>

#include "formats/common/publish/publication.h"
#include "formats/common/publish/replacement.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/recognize/recognize.h"
#include "formats/native/layouts.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "shard/fail.h"

namespace shardwright {
namespace native {
namespace {

// Data files have the id of their write in their names, so they grow in place, beside those of the
// checkpoint that they replace. Renaming the new index over the old one is then the whole commit.
class NativeWriter final : public Writer {
 public:
  NativeWriter(const WriteRequest& request, const Formats& formats)
      : request_(request),
        formats_(formats),
        layouts_(request, request.path),
        publication_(request, formats, request.path, path_of(kIndexName)) {}

  bool is_sharded() const override { return true; }
  std::size_t file_count() const override { return request_.shards; }

  FileLayout file(std::size_t shard) const override { return layouts_.data_file(shard); }

  std::string directory() const override { return request_.path; }

  void prepare(Store& files) override {
    permissions_ = permissions_of_replaced(files);
    preparation.is_private = permissions_ && permissions_->is_private();
    publication_.begin(files);
  }

  void commit(Store& files, const std::vector<std::string>& receipts) override {
    const std::vector<FileRow> rows = Layouts::rows_of(receipts);
    FileLayout index = layouts_.index(rows);
    index.path = publication_.temporary_path();
    write_file(files, index, preparation.is_private, request_.sync);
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
  // Another job may replace or prune the checkpoint while it is examined. What is there then
  // counts.
  std::optional<Permissions> permissions_of_replaced(Store& files) const {
    while (true) {
      const std::uint64_t version = version_of_index(files);
      try {
        return narrowest_permissions(files, request_.path, examine_destination(files));
      } catch (const IoError&) {
        files.refresh();
        if (version_of_index(files) == version) throw;
      }
    }
  }

  // 0 if there is none.
  std::uint64_t version_of_index(Store& files) const {
    if (files.kind(request_.path) != PathKind::directory) return 0;
    const Directory destination{files, request_.path, files.list(request_.path)};
    try {
      return destination.has(kIndexName) ? destination.open(kIndexName)->version() : 0;
    } catch (const IoError&) {
      return 0;  // It has just gone, or examine_destination() will say what is wrong with it.
    }
  }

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
  Layouts layouts_;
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
