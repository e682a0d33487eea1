#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/writer.h"

namespace shardwright {

std::uint64_t random_id();
/// A checkpoint's id as it stands in file names: 16 hexadecimal digits.
std::string id_text(std::uint64_t id);

/// The steps that all writers share: a file grows under a temporary name in `directory`, and one
/// rename makes it the checkpoint.
class Publication {
 public:
  Publication(const WriteRequest& request, std::string directory, std::string final_path);

  /// Whether a file of this name is the temporary of some write.
  static bool is_temporary(std::string_view name);
  const std::string& temporary_path() const { return temporary_path_; }
  [[noreturn]] void refuse_existing() const;

  /// Makes the directory and its parents.
  void begin(FileSystem& files);
  /// Renames the temporary into place. With `sync`, all that the directory holds is durable before
  /// the rename, and the rename before the return.
  void publish(FileSystem& files);
  /// The same, with a step of the caller's own for the rename.
  void publish_by(FileSystem& files, const std::function<void()>& rename);
  /// Between begin() and the rename, removes the temporary, `others` and the directories made.
  void abandon(FileSystem& files, const std::vector<std::string>& others = {}) noexcept;

 private:
  const WriteRequest& request_;
  std::string directory_;
  std::string final_path_;
  std::string temporary_path_;
  std::vector<std::string> made_;  // Innermost first.
  bool pending_ = false;
};

/// Removes what it can. For tidying, where a failure must not hide the outcome of the write.
void remove_quietly(FileSystem& files, const std::vector<std::string>& paths) noexcept;

}  // namespace shardwright
