#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/common/format.h"
#include "formats/common/publish/directory_lock.h"
#include "formats/common/publish/hidden_files.h"

// How a write becomes a checkpoint, so that a reader finds the old one or the new one whenever the
// write fails or dies, and so that jobs which share a destination do not harm each other.
//
//   1. prepare: clear what dead writes left, refuse a destination that may not be replaced, and
//      take this write's own lock (write_lock.h).
//   2. The engine fills files under names that no reader looks at (hidden_files.h), or in a bucket
//      as uploads (open_uploads.h).
//   3. commit: sync them, and rename them into place, the index last. A format of several files
//      holds the DirectoryLock meanwhile, and first looks at the destination again (replacement.h).
//   4. Remove the replaced files and the hidden ones, the lock last. Nothing here fails the write.
//
// A long conversion also notes how far step 2 has got, so that another can go on from there
// (progress_log.h).
//
// A format that is one file uses FileWriter, and one that is a directory derives from
// DirectoryWriter. This folder learns about other formats' files only from the Formats it is given.
namespace shardwright {

std::uint64_t random_id();
/// A checkpoint's id as it stands in file names: 16 hexadecimal digits.
std::string id_text(std::uint64_t id);

/// The steps that all writers share: a file grows under a temporary name in `directory`, and one
/// rename makes it the checkpoint.
class Publication {
 public:
  /// The first two arguments must outlive it.
  Publication(const WriteRequest& request, const Formats& formats, std::string directory,
              std::string final_path);

  const std::string& temporary_path() const { return temporary_path_; }
  HiddenFiles& hidden() { return hidden_; }
  const HiddenFiles& hidden() const { return hidden_; }
  [[noreturn]] void refuse_existing() const;
  /// Refuses to replace what is there, unless that is asked for and can be done safely.
  void require_replaceable(Store& files) const;
  /// Refuses a directory that holds these names, unless there are none or overwriting is asked for.
  void require_empty(const std::vector<std::string>& names) const;

  /// For a format that is a directory: clears what ended writes left in the destination, and locks
  /// it. Gives null if it does not exist yet, and throws UsageError if it is no directory.
  std::unique_ptr<DirectoryLock> lock_destination(Store& files) const;
  /// Makes the directory and its parents.
  void make_directory(Store& files);
  /// The same, and takes the lock of the hidden files in it.
  void begin(Store& files);
  /// Under the DirectoryLock: throws if another write has taken this one for dead, and cleared it.
  void require_undisturbed(Store& files) const;
  /// Renames the temporary into place. With `sync`, all that the directory holds is durable before
  /// the rename, and the rename before the return.
  void publish(Store& files);
  /// The same, with a step of the caller's own for the rename.
  void publish_by(Store& files, const std::function<void()>& rename);
  /// Runs the request that puts the new checkpoint in the place of the old. If it fails in a
  /// bucket, the server may still be at it, so abandon() then leaves all files to the next write.
  void switch_by(const std::function<void()>& request);
  /// After the commit: removes `obsolete` and the hidden files, as far as it can.
  void finish(Store& files, const std::vector<std::string>& obsolete = {});
  /// With `sync`, makes the directories that were made durable.
  void sync_made_directories(Store& files) const;
  /// Removes `others` if there was no rename, and then the hidden files and the directories made.
  void abandon(Store& files, const std::vector<std::string>& others = {}) noexcept;

 private:
  void begin_in_bucket(Store& files);

  const WriteRequest& request_;
  const Formats& formats_;
  std::string directory_;
  std::string final_path_;
  std::shared_ptr<HiddenFiles> own_or_resumed_;
  HiddenFiles& hidden_ = *own_or_resumed_;
  std::string temporary_path_;
  std::vector<std::string> made_;  // Innermost first.
  bool pending_ = false;           // Whether files have been made, and not yet published.
  bool is_in_doubt_ = false;
};

/// Makes a file of `size` zero bytes. With `is_private`, only its owner can read what is written.
std::unique_ptr<OutputFile> create_file(Store& files, const std::string& path, std::int64_t size,
                                        bool is_private);
/// Writes a whole file that has no payload, such as an index, in order, at the layout's path.
void write_file(Store& files, const FileLayout& layout, bool is_private, bool sync);

/// The permissions that all the named files in a directory have in common; nothing if there is no
/// such file.
std::optional<Permissions> narrowest_permissions(Store& files, const std::string& directory,
                                                 const std::vector<std::string>& names);

/// Removes files that lie in one place.
void remove_files(Store& files, const std::vector<std::string>& paths);
/// Removes what it can. For tidying, where a failure must not hide the outcome of the write.
void remove_quietly(Store& files, const std::vector<std::string>& paths) noexcept;

}  // namespace shardwright
