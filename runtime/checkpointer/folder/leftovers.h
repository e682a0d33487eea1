#pragma once

#include <string>
#include <vector>

#include "formats/common/publish/write_lock.h"

// What a run folder holds while steps come and go, and how it is cleared after a crash.
namespace shardwright {

/// The directory in which the write `id` grows, beside a locked file that shows it to be alive.
class Workspace {
 public:
  Workspace(std::string folder, std::uint64_t id);

  const std::string& path() const { return path_; }
  /// Takes the lock. The directory may be made from then on.
  void claim(Store& files) { lock_.take(files); }
  /// Removes the lock, and the directory unless it has been published.
  void release(Store& files) noexcept;

 private:
  std::string folder_;
  std::uint64_t id_;
  std::string path_;
  WriteLock lock_;
};

/// Renames a directory to `.removing-*`, so that nobody finds it half removed under its own name.
void move_to_trash(Store& files, const std::string& folder, const std::string& name,
                   std::uint64_t id);

/// Removes what is in the trash, and the workspaces whose writers are surely gone, and clears
/// marks. Without marks it takes no space, so it works on a full disk. Returns a sentence for each
/// thing that stays.
std::vector<std::string> clear_leftovers(Store& files, const std::string& folder);

}  // namespace shardwright
