#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/common/publish/write_lock.h"

namespace shardwright {

/// The files that one write keeps in a directory until it ends, all named `.shardwright-<id>.*`.
/// One of them is a lock, by which other writes tell that this one is still running.
class HiddenFiles {
 public:
  HiddenFiles(std::string directory, std::uint64_t id)
      : directory_(std::move(directory)), id_(id), lock_(path("lock")) {}

  /// The id of the write to which a file of this name belongs, if it is such a file.
  static std::optional<std::uint64_t> owner_of(std::string_view name);

  const std::string& directory() const { return directory_; }
  std::uint64_t id() const { return id_; }
  /// The path of the one that ends in `.suffix`.
  std::string path(std::string_view suffix) const;

  /// Takes the lock. It comes before every other file of the write.
  void lock(Store& files) { lock_.take(files); }
  bool is_locked() const { return lock_.is_own(); }
  /// Gives the lock up and removes its file, if it can.
  void unlock(Store& files) noexcept;
  /// Removes them all, the lock last.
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

/// Keeps other writes from moving a directory's files, for as long as it lives. It waits for them.
class DirectoryLock {
 public:
  DirectoryLock(Store& files, const std::string& directory);
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock();

  const std::string& directory() const { return directory_; }
  /// False where the file system has no locks.
  bool is_effective() const { return lock_.state == Lock::State::taken; }

  /// Its file is named as that of a write with this id.
  static constexpr std::uint64_t kId = 0;

 private:
  Store& files_;
  std::string directory_;
  std::string path_;
  Lock lock_;
};

/// `names` without what no user put there: the hidden files of writes, and the file system's own.
std::vector<std::string> without_bookkeeping(std::vector<std::string> names);

}  // namespace shardwright
