#pragma once

#include <functional>
#include <set>

#include "formats/common/format.h"

namespace shardwright {

/// Collects the files of one checkpoint in a directory, for Format::find_checkpoints.
class FileCollector {
 public:
  explicit FileCollector(const Directory& directory) : directory_(directory) {}

  /// Adds a file, if the directory has it.
  void add(const std::string& name);
  /// Adds an index, if the directory has it, and calls `read` to add what that lists. A FormatError
  /// from `read` marks the checkpoint as damaged.
  void add_index(const std::string& name, const std::function<void(const File&)>& read);
  CheckpointFiles take() { return std::move(found_); }

 private:
  const Directory& directory_;
  std::set<std::string> added_;
  CheckpointFiles found_;
};

}  // namespace shardwright
