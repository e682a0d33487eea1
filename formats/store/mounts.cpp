#include "formats/store/mounts.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <mntent.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <random>

#include "shard/fail.h"

namespace shardwright {
namespace {

// These list what is known: an overlay or a FUSE mount may hide anything.
constexpr std::array<std::uint32_t, 5> kLocalTypes{
    EXT4_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC, TMPFS_MAGIC,
    0x58465342,  // XFS, which older kernel headers do not name
};
constexpr std::array<std::uint32_t, 8> kCoherentNetworkTypes{
    NFS_SUPER_MAGIC,
    0x7461636f,  // OCFS2
    0x00c36400,  // CephFS
    0x01161970,  // GFS2
    0x0bd00bd0,  // Lustre
    0x19830326,  // BeeGFS
    0x47504653,  // GPFS
    0xaad7aaea,  // PanFS
};

bool is_of_type(const struct statfs& disk, std::span<const std::uint32_t> types) {
  return std::ranges::count(types, static_cast<std::uint32_t>(disk.f_type)) > 0;
}

constexpr std::array<std::uint32_t, 1> kFuseType{0x65735546};
constexpr std::array<std::uint32_t, 2> kSmbTypes{0xff534d42, 0xfe534d42};

bool lies_on(const std::string& path, std::span<const std::uint32_t> types) {
  struct statfs disk {};
  return statfs(path.c_str(), &disk) == 0 && is_of_type(disk, types);
}

}  // namespace

std::string kernel_id() {
  std::string id;
  if (std::ifstream("/proc/sys/kernel/random/boot_id") >> id) return id;
  std::random_device random;
  return fmt::format("{}-{}", random(), random());
}

Medium medium_of(int descriptor) {
  struct statfs disk {};
  if (fstatfs(descriptor, &disk) != 0) return Medium::other;
  if (is_of_type(disk, kLocalTypes)) return Medium::local_disk;
  return is_of_type(disk, kSmbTypes) ? Medium::smb : Medium::other;
}

bool is_on_fuse(const std::string& path) { return lies_on(path, kFuseType); }
bool is_on_smb(const std::string& path) { return lies_on(path, kSmbTypes); }

std::string nearest_directory(std::string path) {
  struct stat status {};
  while ((stat(path.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) &&
         path != parent_directory(path))
    path = parent_directory(path);
  return path;
}

bool forget_missing_name(const std::string& path) {
  const std::string directory = nearest_directory(parent_directory(path));
  if (!lies_on(directory, kCoherentNetworkTypes)) return false;
  const int descriptor = open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor >= 0) close(descriptor);
  // What has come to light may be a directory on the way, with a missing name of its own.
  if (nearest_directory(parent_directory(path)).size() > directory.size())
    forget_missing_name(path);
  return descriptor >= 0;
}

Mount find_mount(const std::string& path) {
  const std::string directory = nearest_directory(path);
  struct stat status {};
  stat(directory.c_str(), &status);
  const bool is_network = lies_on(directory, kCoherentNetworkTypes);
  // NFS can be mounted with nolock, and Lustre with localflock.
  return {fmt::format("{} {}", kernel_id(), status.st_dev),
          is_network || lies_on(directory, kLocalTypes), is_network || is_on_fuse(directory)};
}

FileSystem describe_file_system(const std::string& path) {
  struct statfs disk {};
  std::error_code error;
  const std::string real = std::filesystem::canonical(path, error).string() + "/";
  if (error || statfs(path.c_str(), &disk) != 0)
    fail<IoError>("{}: cannot examine its file system", printable(path));
  FileSystem found{"an unknown file system",
                   static_cast<std::int64_t>(disk.f_bavail * disk.f_bsize),
                   is_of_type(disk, kLocalTypes)};
  FILE* table = setmntent("/proc/self/mounts", "r");
  if (table == nullptr) return found;
  // The deepest mount above the path holds it, and of two at one place the later.
  std::size_t depth = 0;
  while (const mntent* mount = getmntent(table)) {
    const std::string place = std::filesystem::path(mount->mnt_dir) / "";
    if (!real.starts_with(place) || place.size() < depth) continue;
    depth = place.size();
    found.type = mount->mnt_type;
  }
  endmntent(table);
  return found;
}

void drop_from_cache(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  close(descriptor);
}

}  // namespace shardwright
