#include "formats/store/mounts.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <random>

#include "shard/fail.h"

namespace shardwright {
namespace {

// These list what is known: an overlay or a FUSE mount may hide anything.
constexpr std::array<std::uint32_t, 5> kLocalTypes{
    EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC, TMPFS_MAGIC};
constexpr std::array<std::uint32_t, 8> kCoherentNetworkTypes{
    NFS_SUPER_MAGIC, OCFS2_SUPER_MAGIC,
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

// Host names can be equal on two machines, and differ between containers on one.
std::string kernel_id() {
  std::string id;
  if (std::ifstream("/proc/sys/kernel/random/boot_id") >> id) return id;
  std::random_device random;
  return fmt::format("{}-{}", random(), random());
}

}  // namespace

bool is_on_local_disk(int descriptor) {
  struct statfs disk {};
  return fstatfs(descriptor, &disk) == 0 && is_of_type(disk, kLocalTypes);
}

Mount find_mount(std::string path) {
  struct stat status {};
  while (stat(path.c_str(), &status) != 0 && path != parent_directory(path))
    path = parent_directory(path);
  struct statfs disk {};
  const bool is_coherent =
      statfs(path.c_str(), &disk) == 0 &&
      (is_of_type(disk, kLocalTypes) || is_of_type(disk, kCoherentNetworkTypes));
  return {fmt::format("{} {}", kernel_id(), status.st_dev), is_coherent};
}

}  // namespace shardwright
