#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "formats/store/uploads.h"
#include "shard/piece.h"

namespace shardwright {

// formats/store/ gives bytes by path, and knows no tensor. It may use only shard/. Start with
// Store, below, which is all that the rest of the product knows of storage; stores.h chooses one
// for a path, and remote/ has those behind URLs. Failures are IoErrors that name the path and the
// cause. Every call may come from any thread.

/// How a store likes to be read.
struct RequestLimits {
  /// The most bytes in one request.
  std::int64_t size = std::int64_t{4} << 20;
  /// How many requests are worth having under way at once, beyond one for each core.
  int in_flight = 1;
  /// Unwanted bytes up to this many cost less to read than another request does.
  std::int64_t merge_gap = std::int64_t{64} << 10;

  friend bool operator==(const RequestLimits&, const RequestLimits&) = default;
};

/// A regular file, open for reading. Reading past its end is a FormatError ("truncated").
class File : public ByteSource {
 public:
  virtual const std::string& path() const = 0;
  /// The size when it was opened.
  virtual std::int64_t size() const = 0;
  /// Differs once the file has been rewritten or replaced; 0 if that cannot be told.
  virtual std::uint64_t version() const = 0;
  /// Differs also where a rewrite has kept the version, as `cp -p` may, but after a mere chmod too.
  /// It is 0 where the version tells all.
  virtual std::int64_t last_touched() const { return 0; }
  /// Whether it is known to lie on a disk of this host.
  virtual bool is_local() const { return false; }
  /// Unless a store knows better, a file that is not local is taken to be slow to answer.
  virtual RequestLimits request_limits() const { return {.in_flight = is_local() ? 1 : 32}; }
  /// Maps a range for as long as the result lives, or returns null where mapping is not safe, as
  /// on a network file system. Touch the bytes only under a MappedReadGuard.
  virtual std::shared_ptr<const std::byte> map(std::int64_t offset, std::int64_t size) const;
  /// Throws if the open file has been cut short or written to since it was opened.
  virtual void require_unchanged() const {}

  void read_all(std::span<const Request> requests) const override;
  /// Checks the range against size() before it allocates.
  std::string read_string(std::int64_t offset, std::int64_t size) const;
  /// Throws the "truncated" error unless the range lies inside the file.
  void require_range(std::int64_t offset, std::int64_t size) const;
  /// This file as a source of pieces.
  std::shared_ptr<const SourceFile> as_source() const;
};

/// A file open for writing. Where Abilities allow it, several ranks may write different ranges of
/// it.
class OutputFile {
 public:
  virtual ~OutputFile() = default;
  virtual void write(std::int64_t offset, std::span<const std::byte> bytes) = 0;
  /// Asks the disk to start on a written range, so that finish() has less to wait for.
  virtual void start_sync(std::int64_t /*offset*/, std::int64_t /*size*/) {}
  /// Closes the file, first syncing it if asked, and reports errors that were held back.
  virtual void finish(bool sync) = 0;
};

enum class PathKind { missing, file, directory, other };

struct PathStatus {
  bool is_link = false;
  std::int64_t modified = 0;  ///< Seconds since 1970.
  std::int64_t size = 0;
};

/// Who may use a file.
struct Permissions {
  /// For an owner or a group that is to stay as it is.
  static constexpr std::uint32_t kUnchanged = ~std::uint32_t{0};

  std::uint32_t mode = 0;
  std::uint32_t owner = kUnchanged;
  std::uint32_t group = kUnchanged;
  /// The POSIX access control list, as the system stores it; empty for none.
  std::string acl;

  /// Those of a file that only its owner may read and write.
  static Permissions owner_only() { return {.mode = 0600}; }
  bool is_private() const { return (mode & 0044) != 0044 || !acl.empty(); }
  /// Takes away what `other` does not allow.
  void narrow_to(const Permissions& other);
};

/// A file system as one host has mounted it.
struct Mount {
  /// Equal only for processes that share its cache and its locks.
  std::string id;
  /// Whether writes to different ranges of one file are known to add up, from whichever hosts.
  /// Mounts of object stores upload a file whole, so that one host's writes replace another's.
  bool is_coherent = false;
  /// Whether a lock that is granted may mean nothing to other hosts.
  bool may_lack_locks = false;
};

/// What can be done in some place, beyond writing a new file from its start to its end.
struct Abilities {
  enum class Writes {
    anywhere,  ///< Also create() with a size, and reopen().
    in_order,  ///< Nothing more.
    in_parts,  ///< Uploads.
  };
  Writes writes = Writes::anywhere;
  /// Whether rename() can put a file in the place of another. If not, it copies through this host.
  bool renames_files = true;
  /// Whether it does so for a directory in one step.
  bool renames_directories = true;
};

/// An exclusive lock, which lasts until `holder` goes or its process ends.
struct Lock {
  enum class State { taken, busy, unsupported, missing };
  State state = State::unsupported;
  std::shared_ptr<void> holder;
};

class Store {
 public:
  virtual ~Store() = default;

  /// Follows symbolic links.
  virtual PathKind kind(const std::string& path) = 0;
  /// Does not follow a symbolic link.
  virtual PathStatus examine(const std::string& path) = 0;
  /// Text that stays with a file when it is renamed, and that another file of its name would not
  /// have. Does not follow a symbolic link.
  virtual std::string stamp(const std::string& path) = 0;
  /// The names in a directory, sorted.
  virtual std::vector<std::string> list(const std::string& directory) = 0;
  /// Those that start with `prefix`, which a bucket finds without going through the others.
  virtual std::vector<std::string> list_starting(const std::string& directory,
                                                 std::string_view prefix);
  virtual std::unique_ptr<File> open(const std::string& path) = 0;
  /// A hint that `look` is about to be called on each of these files, one after another.
  virtual void read_ahead(const std::vector<std::string>& /*paths*/,
                          const std::function<void(const File&)>& /*look*/) {}
  /// Forgets what it remembers of listings, so that others' changes show.
  virtual void refresh() {}

  /// Of the place where `path` lies or would lie. Throws UsageError for a store that is read only.
  virtual Abilities abilities(const std::string& path) = 0;
  /// Null unless that place writes in parts.
  virtual Uploads* uploads(const std::string& /*path*/) { return nullptr; }
  /// Makes a new file of `size` zero bytes. The path must be free.
  virtual std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) = 0;
  /// Opens a file that create() made, perhaps on another rank.
  virtual std::unique_ptr<OutputFile> reopen(const std::string& path) = 0;
  /// Sets the time of a small file, which holds `content`, to now.
  virtual void touch(const std::string& path, std::string_view content) = 0;
  /// Makes a directory and any missing parents.
  virtual void make_directories(const std::string& path) = 0;
  /// `to` appears at once, unless Abilities say otherwise. Without `replace`, an existing `to` is
  /// an error.
  virtual void rename(const std::string& from, const std::string& to, bool replace) = 0;
  /// Follows symbolic links.
  virtual Permissions permissions(const std::string& path) = 0;
  /// Sets as much as the file system and the user's rights allow. A group that is not the one
  /// asked for gets no more than everybody does.
  virtual void set_permissions(const std::string& path, const Permissions& permissions) = 0;
  /// Where `path` lies, or would lie if it were made.
  virtual Mount mount_of(const std::string& path) = 0;
  /// Tries once to lock a file. It is never `missing` with `creates`.
  virtual Lock lock(const std::string& path, bool creates) = 0;
  /// Removes a file or an empty directory, if it exists.
  virtual void remove(const std::string& path) = 0;
  virtual void sync_directory(const std::string& path) = 0;
};

/// The operating system's.
Store& posix_store();

/// Throws IoError if the file has been replaced, rewritten or removed. Null, or a version of 0,
/// gives nothing to check.
void require_still_there(Store& files, const std::shared_ptr<const SourceFile>& file);

/// Makes a new file that holds `content`.
void write_new_file(Store& files, const std::string& path, std::string_view content, bool sync);
/// Copies a file to a new path, through this host. A copy that fails is removed.
void copy_file(Store& files, const std::string& from, const std::string& to, bool sync);

/// Calls `request` for each number below `count`: many at once if `place` is a URL, and else in
/// order. It stops at the first error.
void overlap_requests(const std::string& place, std::size_t count,
                      const std::function<void(std::size_t)>& request);

/// The path of a file that a checkpoint names. Throws a FormatError that starts with `origin` if
/// the name is absolute or climbs out of `directory`. Symbolic links are left alone.
std::string path_inside(const std::string& directory, std::string_view name,
                        std::string_view origin);
/// The directory that holds `path`; "." if it names none. A bucket or a host holds itself.
std::string parent_directory(const std::string& path);
/// Whether two paths lead to one file or directory that exists, or are one URL.
bool is_same_file(const std::string& a, const std::string& b);

}  // namespace shardwright
