#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/common/publish/hidden_files.h"
#include "formats/common/writer.h"

namespace shardwright {

std::uint64_t random_id();
/// A checkpoint's id as it stands in file names: 16 hexadecimal digits.
std::string id_text(std::uint64_t id);

/// The steps that all writers share: a file grows under a temporary name in `directory`, and one
/// rename makes it the checkpoint.
class Publication {
 public:
  Publication(const WriteRequest& request, std::string directory, std::string final_path);

  /// Whether a file of this name is one of the HiddenFiles of some write.
  static bool is_temporary(std::string_view name);
  const std::string& temporary_path() const { return temporary_path_; }
  HiddenFiles& hidden() { return hidden_; }
  const HiddenFiles& hidden() const { return hidden_; }
  [[noreturn]] void refuse_existing() const;
  /// Refuses a directory that holds these names, unless there are none or overwriting is asked for.
  void require_empty(const std::vector<std::string>& names) const;

  /// Makes the directory and its parents.
  void make_directory(Store& files);
  /// The same, and takes the lock of the hidden files in it.
  void begin(Store& files);
  /// Renames the temporary into place. With `sync`, all that the directory holds is durable before
  /// the rename, and the rename before the return.
  void publish(Store& files);
  /// The same, with a step of the caller's own for the rename.
  void publish_by(Store& files, const std::function<void()>& rename);
  /// With `sync`, makes the directories that were made durable.
  void sync_made_directories(Store& files) const;
  /// Removes `others` if there was no rename, and then the hidden files and the directories made.
  void abandon(Store& files, const std::vector<std::string>& others = {}) noexcept;

 private:
  const WriteRequest& request_;
  std::string directory_;
  std::string final_path_;
  HiddenFiles hidden_;
  std::string temporary_path_;
  std::vector<std::string> made_;  // Innermost first.
  bool pending_ = false;
};

/// No more than each of the named files in a directory allows; nothing if there is no such file.
std::optional<Permissions> narrowest_permissions(Store& files, const std::string& directory,
                                                 const std::vector<std::string>& names);

/// Removes what it can. For tidying, where a failure must not hide the outcome of the write.
void remove_quietly(Store& files, const std::vector<std::string>& paths) noexcept;

}  // namespace shardwright
