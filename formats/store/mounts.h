#pragma once

#include "formats/store/store.h"

// What is known of this host's file systems, by their types.
namespace shardwright {

/// Whether an open file is known to lie on a disk of this host.
bool is_on_local_disk(int descriptor);
/// Store::mount_of() for the operating system's files.
Mount find_mount(std::string path);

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
