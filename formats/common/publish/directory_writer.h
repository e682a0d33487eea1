#pragma once

#include "formats/common/publish/publication.h"
#include "formats/common/publish/replacement.h"

namespace shardwright {

/// The base of the foreign formats that are a directory. The files grow in a hidden directory
/// inside the destination, and are then moved out of it, the index last. The destination itself
/// stays, and so does every file in it that the replaced checkpoint's index does not list.
class DirectoryWriter : public Writer {
 public:
  DirectoryWriter(const WriteRequest& request, const Formats& formats);

  std::vector<std::string> warnings() const final { return notes; }
  std::string upload_path(const std::string& path) const final {
    return final_path(base_name(path));
  }
  std::string directory() const final { return request.path; }
  void prepare(Store& files) final;
  void commit(Store& files, const std::vector<std::string>& receipts) final;
  void abandon(Store& files) noexcept final { publication_.abandon(files); }

 protected:
  /// The name of the file by which a reader finds the new checkpoint.
  virtual std::string index_name() const = 0;
  /// The name of data file `index`, or empty if there is none.
  virtual std::string file_name(std::size_t index, const std::string& receipt) const = 0;
  /// The checkpoint of the writer's own format in the destination, if it has one.
  virtual CheckpointFiles find_own(const Directory& destination) const = 0;
  /// Of the names that would stay beside the new checkpoint, those that a reader would take in its
  /// place. Any of them makes the write fail. Here they are other indexes, and the steps of a run.
  virtual std::vector<std::string> rivals_among(const std::vector<std::string>& staying) const;
  /// The format's own look at the destination, which may refuse it before anything is written.
  virtual void examine(Store& files, const std::vector<std::string>& staying) = 0;
  /// Another look at the commit, if other names stay by then than examine() saw.
  virtual void reexamine(Store& /*files*/, const std::vector<std::string>& /*staying*/) const {}
  /// Writes the files other than data files.
  virtual void complete(Store& /*files*/, const std::vector<std::string>& /*receipts*/) {}
  /// Whether a file that complete() has written may replace a different one of that name, which is
  /// no part of the old checkpoint.
  virtual bool may_replace_unlisted(Store& /*files*/) const { return false; }

  /// Where a file of this name grows.
  std::string path_of(std::string_view name) const;
  /// Where it ends up.
  std::string final_path(std::string_view name) const;
  void write_small_file(Store& files, std::string_view name, const ByteChain& bytes) const;
  /// Refuses the destination for holding these files, if there are any.
  void refuse_beside(const std::vector<std::string>& names) const;
  /// Whether the destination is the checkpoint that is being converted.
  bool is_in_place() const { return is_same_file(request.source, request.path); }
  /// The names of the checkpoint that is replaced, and whether find_own() found it.
  const std::vector<std::string>& old_names() const { return old_names_; }
  bool is_old_of_own_format() const { return is_old_of_own_format_; }

  const WriteRequest& request;
  const Formats& formats;
  /// What warnings() gives.
  std::vector<std::string> notes;

 private:
  /// Finds the checkpoint to replace in the locked destination, and returns the names that stay.
  std::vector<std::string> find_old(Store& files, const DirectoryLock& lock);
  void choose_old(const Directory& destination);
  std::vector<std::string> staged_names(Store& files,
                                        const std::vector<std::string>& data_files) const;
  void require_replaceable(Store& files, const std::string& name, bool is_data) const;
  Replacement plan(Store& files, const std::vector<std::string>& data_files) const;
  void pass_on_permissions(Store& files, const std::vector<std::string>& arriving) const;

  Publication publication_;
  /// What the destination held when it was last looked at, and the checkpoint among that.
  std::vector<std::string> names_;
  std::vector<std::string> old_names_;
  /// What examine() was given.
  std::vector<std::string> staying_;
  bool is_old_of_own_format_ = false;
};

}  // namespace shardwright
