#pragma once

#include "formats/store/store.h"

// What is known of this host's file systems, by their types.
namespace shardwright {

enum class Medium { local_disk, smb, other };
/// Where an open file is known to lie.
Medium medium_of(int descriptor);
/// Store::mount_of() for the operating system's files.
Mount find_mount(const std::string& path);
/// Store::abilities() for them. It tries a mount of unknown type once, with a few hidden files.
Abilities find_abilities(const std::string& path);
bool is_on_fuse(const std::string& path);
bool is_on_smb(const std::string& path);
/// The deepest directory that exists, of `path` and those above it.
std::string nearest_directory(std::string path);
/// An NFS client remembers for up to a minute that a name is missing, unless its directory is
/// opened. This does that, and returns whether the name is worth looking up again.
bool forget_missing_name(const std::string& path);
/// Equal for the processes of one machine. Host names can be equal on two machines, and differ
/// between containers on one.
std::string kernel_id();

struct FileSystem {
  /// As `mount` names it, such as "ext4" or "fuse.s3fs".
  std::string type;
  /// Bytes that this user may still fill, quotas aside.
  std::int64_t free = 0;
  bool is_local = false;
};
/// The one that holds a path which exists. Throws IoError.
FileSystem describe_file_system(const std::string& path);
/// Asks the kernel to forget what it has cached of a file that has been synced.
void drop_from_cache(const std::string& path);

}  // namespace shardwright
