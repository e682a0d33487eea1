#pragma once

#include "formats/publication.h"

namespace shardwright {

/// The base of formats that are a directory with no single file to commit it. The directory grows
/// under a temporary name, and then takes the destination's place, or swaps places with it.
class DirectoryWriter : public Writer {
 public:
  explicit DirectoryWriter(const WriteRequest& request);

  void prepare(FileSystem& files) final;
  void commit(FileSystem& files, const std::vector<std::string>& receipts) final;
  void abandon(FileSystem& files) noexcept final;

 protected:
  /// Where a file of this name grows.
  std::string path_of(std::string_view name) const;
  void write_small_file(FileSystem& files, std::string_view name, std::string_view bytes) const;
  /// The name of data file `index`, or empty if there is none.
  virtual std::string file_name(std::size_t index, const std::string& receipt) const = 0;
  /// May refuse, before anything is written. `staying` are the names in the destination that are no
  /// part of its old checkpoint, and will lie beside the new one.
  virtual void examine(FileSystem& files, const std::vector<std::string>& staying) = 0;
  /// Refuses if there are any such files, which a reader would take for part of the checkpoint.
  void refuse_beside(const std::vector<std::string>& names) const;
  /// Writes the files other than data files.
  virtual void complete(FileSystem& files, const std::vector<std::string>& receipts) = 0;

  const WriteRequest& request;

 private:
  void require_swapping(FileSystem& files) const;
  void retire_old(FileSystem& files) const noexcept;

  std::string destination_;
  Publication publication_;
  std::vector<std::string> replaced_;
  bool swaps_ = false;
  bool is_growing_ = false;
};

}  // namespace shardwright
