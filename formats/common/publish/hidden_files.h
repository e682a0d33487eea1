#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/common/publish/write_lock.h"

namespace shardwright {

/// The suffix of the hidden file that holds a write's Replacement.
inline constexpr std::string_view kPlanSuffix = "plan";

/// The files that one write keeps in a directory until it ends, all named `.shardwright-<id>.*`.
/// One of them is a lock, by which other writes tell that this one is still running.
class HiddenFiles {
 public:
  HiddenFiles(std::string directory, std::uint64_t id)
      : directory_(std::move(directory)), id_(id), lock_(path("lock")) {}

  /// The id of the write to which a file of this name belongs, if it is such a file.
  static std::optional<std::uint64_t> owner_of(std::string_view name);

  /// The name of the one of write `id` that ends in `.suffix`.
  static std::string name(std::uint64_t id, std::string_view suffix);
  /// Those of all writes in a directory.
  static std::vector<std::string> names_in(Store& files, const std::string& directory);

  const std::string& directory() const { return directory_; }
  std::uint64_t id() const { return id_; }
  /// The path of the one that ends in `.suffix`.
  std::string path(std::string_view suffix) const;

  /// Takes the lock, unless it has it. That comes before every other file of the write.
  void lock(Store& files) {
    if (!is_locked()) lock_.take(files);
  }
  bool is_locked() const { return lock_.is_own(); }
  /// Gives the lock up and removes its file, if it can.
  void unlock(Store& files) noexcept;
  /// Gives the lock up and leaves all files, so that the next write tidies up.
  void give_up() noexcept { lock_.give_up(); }
  /// Removes them all, the plan first and the lock last.
  void remove_all(Store& files);

  /// For another write, which has listed the directory: whether this one is known not to be
  /// running. If so, this object keeps it from starting, so that its files can be removed.
  bool take_over(Store& files, bool has_more_than_lock);
  /// For another write: whether it shares its locks with this one.
  bool shares_locks(Store& files) const { return lock_.reaches_its_write(files); }

 private:
  std::vector<std::string> paths(Store& files) const;

  std::string directory_;
  std::uint64_t id_;
  WriteLock lock_;
};

/// `names` without what no user put there: the hidden files of writes, and the file system's own.
std::vector<std::string> without_bookkeeping(std::vector<std::string> names);

}  // namespace shardwright
