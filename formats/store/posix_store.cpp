#include <fcntl.h>
#include <linux/limits.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>

#include "formats/store/activity.h"
#include "formats/store/mounts.h"
#include "formats/store/smb.h"
#include "formats/store/store.h"
#include "shard/fail.h"
#include "shard/huge_pages.h"

namespace shardwright {
namespace {

[[noreturn]] void fail_io(const std::string& path, std::string_view action, int code = errno) {
  fail<IoError>("{}: cannot {}: {}", printable(path), action,
                std::generic_category().message(code));
}

class Descriptor {
 public:
  /// If that fails, get() is negative and errno has the cause.
  Descriptor(const std::string& path, int flags)
      : fd_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (fd_ < 0 && errno == ENOENT) {
      forget_missing_name(path);
      fd_ = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
    }
  }
  Descriptor(const std::string& path, int flags, std::string_view action)
      : Descriptor(path, flags) {
    if (fd_ < 0) fail_io(path, action);
  }
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }
  int get() const { return fd_; }
  bool close() { return ::close(std::exchange(fd_, -1)) == 0; }

 private:
  int fd_;
};

// File systems differ in how they say that they lack an operation or one of its flags.
bool is_unsupported(int code) { return code == EINVAL || code == ENOSYS || code == ENOTSUP; }

constexpr const char* kAclAttribute = "system.posix_acl_access";

struct OpenFile {
  Descriptor descriptor;
  Medium medium;
};

// Gives nothing while an SMB client has only a replaced file to offer; see smb.h.
std::optional<OpenFile> try_open_to_read(const std::string& path) {
  // O_NONBLOCK, or opening a named pipe would wait for a writer.
  Descriptor descriptor(path, O_RDONLY | O_NONBLOCK);
  if (const int code = errno; descriptor.get() < 0) {
    if (code == EINVAL && is_on_smb(path)) return {};
    fail_io(path, "open", code);
  }
  const Medium medium = medium_of(descriptor.get());
  if (medium == Medium::smb) {
    forbid_deferred_close(descriptor.get());
    if (holds_replaced_file(path)) return {};
  }
  return OpenFile{std::move(descriptor), medium};
}

OpenFile open_to_read(const std::string& path) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 15s;
  do {
    if (std::optional<OpenFile> file = try_open_to_read(path)) return std::move(*file);
    std::this_thread::sleep_for(100ms);
    ActivityListener::notify();
  } while (std::chrono::steady_clock::now() < deadline);
  fail<IoError>(
      "{}: cannot open: another host has replaced it, and SMB gives this host only the old file "
      "while any process here has that open",
      printable(path));
}

class LocalFile final : public File {
 public:
  LocalFile(const std::string& path, OpenFile file)
      : path_(path), fd_(std::move(file.descriptor)), local_(file.medium == Medium::local_disk) {
    // The kernel may still have the size and time of a file that another host has since replaced.
    if (struct statx fresh{}; !local_)
      statx(fd_.get(), "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &fresh);
    if (fstat(fd_.get(), &status_) != 0) fail_io(path, "examine");
    if (!S_ISREG(status_.st_mode)) fail<IoError>("{}: not a regular file", printable(path));
  }

  const std::string& path() const override { return path_; }
  std::int64_t size() const override { return status_.st_size; }

  bool is_local() const override { return local_; }

  std::uint64_t version() const override {
    std::uint64_t mixed = status_.st_ino;
    for (const std::int64_t part : {size(), status_.st_mtim.tv_sec, status_.st_mtim.tv_nsec}) {
      mixed = mixed * 0x9e3779b97f4a7c15U + part;
    }
    return mixed;
  }

  std::int64_t last_touched() const override {
    return status_.st_ctim.tv_sec * 1'000'000'000 + status_.st_ctim.tv_nsec;
  }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    ActivityListener::notify();
    require_range(offset, std::ssize(out));
    while (!out.empty()) {
      const ssize_t got = pread(fd_.get(), out.data(), out.size(), offset);
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) fail_io(path_, "read");
      if (got == 0) {
        fail<FormatError>("{}: truncated while it was being read, before offset {}",
                          printable(path_), offset);
      }
      offset += got;
      out = out.subspan(got);
    }
  }

  std::shared_ptr<const std::byte> map(std::int64_t offset, std::int64_t count) const override {
    if (!local_) return nullptr;
    require_range(offset, count);
    // The page cache may hold the file in huge pages. One that the mapping covers whole takes a
    // single fault, and one that it cuts takes dozens.
    constexpr auto kHuge = static_cast<std::int64_t>(kHugePage);
    const std::int64_t page = count >= kHuge ? kHuge : sysconf(_SC_PAGESIZE);
    const std::int64_t lead = offset % page;
    const std::size_t length = (lead + count + page - 1) / page * page;
    void* base = mmap(nullptr, length, PROT_READ, MAP_SHARED, fd_.get(), offset - lead);
    if (base == MAP_FAILED) return nullptr;
    return {static_cast<const std::byte*>(base) + lead,
            [base, length](const std::byte*) { munmap(base, length); }};
  }

  void require_unchanged() const override {
    struct stat now {};
    if (fstat(fd_.get(), &now) != 0) fail_io(path_, "examine");
    if (now.st_size < size()) {
      fail<FormatError>("{}: truncated while it was being read, from {} to {} bytes",
                        printable(path_), size(), now.st_size);
    }
    if (now.st_mtim.tv_sec != status_.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != status_.st_mtim.tv_nsec) {
      fail<IoError>("{}: changed while it was being read", printable(path_));
    }
  }

 private:
  std::string path_;
  Descriptor fd_;
  struct stat status_ {};
  bool local_ = false;
};

class LocalOutputFile final : public OutputFile {
 public:
  LocalOutputFile(const std::string& path, int flags, std::string_view action)
      : path_(path), fd_(path, O_WRONLY | flags, action) {}

  void resize(std::int64_t size) {
    if (ftruncate(fd_.get(), size) != 0) fail_io(path_, "write");
  }

  void write(std::int64_t offset, std::span<const std::byte> bytes) override {
    ActivityListener::notify();
    while (!bytes.empty()) {
      const ssize_t put = pwrite(fd_.get(), bytes.data(), bytes.size(), offset);
      if (put < 0 && errno == EINTR) continue;
      if (put < 0) fail_io(path_, "write");
      offset += put;
      bytes = bytes.subspan(put);
    }
  }

  // Only a hint: finish() reports any failure.
  void start_sync(std::int64_t offset, std::int64_t size) override {
    sync_file_range(fd_.get(), offset, size, SYNC_FILE_RANGE_WRITE);
  }

  void finish(bool sync) override {
    ActivityListener::notify();
    if (sync && fsync(fd_.get()) != 0) fail_io(path_, "sync");
    if (!fd_.close()) fail_io(path_, "write");
  }

 private:
  std::string path_;
  Descriptor fd_;
};

class PosixStore final : public Store {
 public:
  PathKind kind(const std::string& path) override {
    ActivityListener::notify();
    struct stat status {};
    for (bool is_first = true; stat(path.c_str(), &status) != 0; is_first = false) {
      if (errno != ENOENT && errno != ENOTDIR) fail_io(path, "examine");
      if (!is_first || !forget_missing_name(path)) return PathKind::missing;
    }
    if (S_ISDIR(status.st_mode)) return PathKind::directory;
    return S_ISREG(status.st_mode) ? PathKind::file : PathKind::other;
  }

  PathStatus examine(const std::string& path) override {
    ActivityListener::notify();
    struct stat status {};
    if (lstat(path.c_str(), &status) != 0) fail_io(path, "examine");
    return {S_ISLNK(status.st_mode), status.st_mtim.tv_sec, status.st_size};
  }

  std::string stamp(const std::string& path) override {
    // Where a rename is a copy, the time does not stay.
    if (!abilities(path).renames_files) return std::to_string(examine(path).size);
    // Opening makes NFS ask the server, which knows of other hosts' writes.
    const Descriptor opened(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW);
    if (medium_of(opened.get()) == Medium::smb) forbid_deferred_close(opened.get());
    struct stat status {};
    if (lstat(path.c_str(), &status) != 0) fail_io(path, "examine");
    return fmt::format("{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  }

  std::vector<std::string> list(const std::string& directory) override {
    ActivityListener::notify();
    std::vector<std::string> names;
    try {
      for (const auto& entry : std::filesystem::directory_iterator(directory)) {
        names.push_back(entry.path().filename());
      }
    } catch (const std::filesystem::filesystem_error& error) {
      fail_io(directory, "list", error.code().value());
    }
    std::sort(names.begin(), names.end());
    return names;
  }

  std::unique_ptr<File> open(const std::string& path) override {
    ActivityListener::notify();
    return std::make_unique<LocalFile>(path, open_to_read(path));
  }

  Abilities abilities(const std::string& path) override {
    ActivityListener::notify();
    return find_abilities(path);
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    ActivityListener::notify();
    auto file = std::make_unique<LocalOutputFile>(path, O_CREAT | O_EXCL, "create");
    if (size > 0) file->resize(size);
    return file;
  }

  std::unique_ptr<OutputFile> reopen(const std::string& path) override {
    ActivityListener::notify();
    return std::make_unique<LocalOutputFile>(path, 0, "open for writing");
  }

  // Some mounts keep no times. A lease there holds only for its first term.
  void touch(const std::string& path, std::string_view /*content*/) override {
    if (utimensat(AT_FDCWD, path.c_str(), nullptr, 0) != 0 && errno != EPERM &&
        !is_unsupported(errno))
      fail_io(path, "renew");
  }

  void make_directories(const std::string& path) override {
    ActivityListener::notify();
    std::error_code error;
    std::filesystem::create_directories(path, error);
    if (error) fail_io(path, "make the directory", error.value());
  }

  void rename(const std::string& from, const std::string& to, bool replace) override {
    ActivityListener::notify();
    if (!replace) {
      if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return;
      // NFS and Lustre reject the flag, which leaves only a check before the rename.
      if (!is_unsupported(errno) && errno != EPERM) fail_io(to, "create");
      if (kind(to) != PathKind::missing) fail_io(to, "create", EEXIST);
    }
    if (std::rename(from.c_str(), to.c_str()) == 0) return;
    const int code = errno;
    const Abilities able = abilities(to);
    if (kind(from) == PathKind::directory && !able.renames_directories) {
      make_directories(to);
      for (const std::string& name : list(from))
        rename(path_inside(from, name, from), path_inside(to, name, to), replace);
    } else if (!able.renames_files) {
      copy_file(*this, from, to, /*sync=*/true);
    } else {
      fail_io(to, "replace", code);
    }
    remove(from);
  }

  Permissions permissions(const std::string& path) override {
    ActivityListener::notify();
    struct stat status {};
    if (stat(path.c_str(), &status) != 0) fail_io(path, "examine");
    std::string acl(XATTR_SIZE_MAX, '\0');
    const ssize_t size = getxattr(path.c_str(), kAclAttribute, acl.data(), acl.size());
    if (size < 0 && errno != ENODATA && !is_unsupported(errno)) fail_io(path, "examine");
    return {status.st_mode & ACCESSPERMS, status.st_uid, status.st_gid,
            acl.substr(0, std::max<ssize_t>(size, 0))};
  }

  // Only what differs is set, since a mount of an object store copies the file for each change.
  void set_permissions(const std::string& path, const Permissions& wanted) override {
    const Permissions present = permissions(path);
    const auto differs = [](std::uint32_t id, std::uint32_t present_id) {
      return id != Permissions::kUnchanged && id != present_id;
    };
    const char* name = path.c_str();
    const bool has_group = !differs(wanted.group, present.group) ||
                           chown(name, Permissions::kUnchanged, wanted.group) == 0;
    const bool has_acl = wanted.acl == present.acl ||
                         (wanted.acl.empty() ? removexattr(name, kAclAttribute)
                                             : setxattr(name, kAclAttribute, wanted.acl.data(),
                                                        wanted.acl.size(), 0)) == 0;
    Permissions allowed = wanted;
    if (!has_group || !has_acl) allowed.narrow_to({.mode = wanted.mode});
    // FAT and some object stores refuse, having one mode for all files.
    if ((allowed.mode != present.mode || wanted.acl != present.acl) &&
        chmod(name, allowed.mode) != 0 && errno != EPERM && !is_unsupported(errno))
      fail_io(path, "set the permissions");
    // Only root may give a file away.
    if (differs(wanted.owner, present.owner))
      std::ignore = chown(name, wanted.owner, Permissions::kUnchanged);
  }

  Mount mount_of(const std::string& path) override {
    ActivityListener::notify();
    return find_mount(path);
  }

  Lock lock(const std::string& path, bool creates) override {
    ActivityListener::notify();
    // Such a mount lets no file be opened for writing a second time.
    if (abilities(path).writes != Abilities::Writes::anywhere) return {};
    const auto file =
        std::make_shared<Descriptor>(path, O_RDWR | O_NOFOLLOW | (creates ? O_CREAT : 0));
    if (file->get() < 0) {
      const int code = errno;
      if (code == ENOENT && !creates) return {Lock::State::missing};
      // On SMB, the name of a removed file is of no use until every client has closed that.
      if (code == ENOENT && is_on_smb(parent_directory(path))) return {Lock::State::busy};
      fail_io(path, "lock", code);
    }
    if (flock(file->get(), LOCK_EX | LOCK_NB) != 0)
      // SMB says that a lock is taken as it says that access is denied.
      return {errno == EWOULDBLOCK || errno == EACCES ? Lock::State::busy
                                                      : Lock::State::unsupported};
    // Its last holder may have removed the file since it was opened here.
    struct stat locked {};
    struct stat named {};
    const bool is_same = fstat(file->get(), &locked) == 0 && stat(path.c_str(), &named) == 0 &&
                         locked.st_ino == named.st_ino;
    return is_same ? Lock{Lock::State::taken, file} : Lock{Lock::State::busy};
  }

  void remove(const std::string& path) override {
    ActivityListener::notify();
    if (std::remove(path.c_str()) != 0 && errno != ENOENT) fail_io(path, "remove");
  }

  void sync_directory(const std::string& path) override {
    ActivityListener::notify();
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY, "open");
    if (fsync(directory.get()) != 0 && !is_unsupported(errno)) fail_io(path, "sync");
  }
};

}  // namespace

Store& posix_store() {
  static PosixStore instance;
  return instance;
}

}  // namespace shardwright
