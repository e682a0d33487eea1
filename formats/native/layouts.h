#pragma once

#include "formats/common/writer.h"
#include "formats/native/tables.h"

namespace shardwright::native {

/// The files of a native checkpoint in a directory, however they are published. The request must
/// outlive it.
class Layouts {
 public:
  /// Refuses what the format cannot hold.
  Layouts(const WriteRequest& request, std::string directory);
  ~Layouts();

  /// A shard that holds nothing has a layout of size 0, which stands for no file.
  FileLayout data_file(std::size_t shard) const;
  /// From the receipts of all data files.
  static std::vector<FileRow> rows_of(const std::vector<std::string>& receipts);
  FileLayout index(const std::vector<FileRow>& rows) const;

 private:
  struct Contents;

  std::string path_of(std::string_view name) const {
    return path_inside(directory_, name, directory_);
  }

  const WriteRequest& request_;
  std::string directory_;
  std::unique_ptr<const Contents> contents_;
  Arrangement arrangement_;
};

}  // namespace shardwright::native
