#pragma once

#include <cstdint>

namespace shardwright::profile {

/// The kernel's counts of resident pages, in bytes.
struct ProcessMemory {
  /// Anonymous and shared memory, which the kernel cannot just drop.
  std::int64_t resident = 0;
  std::int64_t file_mapped = 0;
};

/// This process's counts. It allocates nothing, so a hook may call it.
ProcessMemory own_memory();
/// What the process's descendants have written and share with nobody. Takes milliseconds for each.
std::int64_t children_memory();

}  // namespace shardwright::profile
