#pragma once

#include "formats/store/store.h"

// What is known of this host's file systems, by their types.
namespace shardwright {

/// Whether an open file is known to lie on a disk of this host.
bool is_on_local_disk(int descriptor);
/// Store::mount_of() for the operating system's files.
Mount find_mount(std::string path);

}  // namespace shardwright
