#pragma once

#include <string>

namespace shardwright {

struct NcclLibrary {
  std::string version;
  std::string path;
};

/// Loads the NCCL that groups will use, and starts nothing. Throws Error if there is none.
NcclLibrary find_nccl();

}  // namespace shardwright
