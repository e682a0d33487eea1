#pragma once

#include "formats/common/publish/checkpoint_files.h"
#include "formats/common/publish/publication.h"
#include "formats/common/publish/replacement.h"

namespace shardwright {

/// The base of the foreign formats that are a directory. The files grow in a hidden directory
/// inside the destination, and are then moved out of it, the index last. The destination itself
/// stays, and so does every file in it that the replaced checkpoint's index does not list.
class DirectoryWriter : public Writer {
 public:
  DirectoryWriter(const WriteRequest& request, std::string format);

  void prepare(Store& files) final;
  void commit(Store& files, const std::vector<std::string>& receipts) final;
  void abandon(Store& files) noexcept final;

 protected:
  /// Where a file of this name grows.
  std::string path_of(std::string_view name) const;
  void write_small_file(Store& files, std::string_view name, std::string_view bytes) const;
  /// The name of data file `index`, or empty if there is none.
  virtual std::string file_name(std::size_t index, const std::string& receipt) const = 0;
  /// May refuse, before anything is written. `staying` are the names in the destination that are no
  /// part of its old checkpoint, and will lie beside the new one.
  virtual void examine(Store& files, const std::vector<std::string>& staying) = 0;
  /// Refuses if there are any such files, which a reader would take for part of the checkpoint.
  void refuse_beside(const std::vector<std::string>& names) const;
  /// Writes the files other than data files.
  virtual void complete(Store& files, const std::vector<std::string>& receipts) = 0;

  const WriteRequest& request;

 private:
  std::string final_path(std::string_view name) const;
  /// Finds the checkpoint to replace in the locked destination, and returns the names that stay.
  std::vector<std::string> find_old(Store& files, const DirectoryLock& lock);
  void refuse_rivals(const std::vector<std::string>& staying) const;
  std::vector<std::string> staged_names(Store& files,
                                        const std::vector<std::string>& data_files) const;
  void require_replaceable(Store& files, const std::string& name, bool is_data) const;
  Replacement plan(Store& files, const std::vector<std::string>& data_files) const;
  void pass_on_permissions(Store& files, const std::vector<std::string>& arriving) const;

  std::string format_;
  Publication publication_;
  /// What the destination held when it was last looked at, and the checkpoint among that.
  std::vector<std::string> names_;
  CheckpointFiles old_;
};

}  // namespace shardwright
