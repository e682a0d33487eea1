#pragma once

#include <string>
#include <vector>

#include "runtime/group/communicator.h"

namespace shardwright {

/// Collective. Adds to rank 0's warnings each one that only other ranks have, once, with those
/// ranks in front. So a program that logs on rank 0 misses none.
void gather_warnings(Communicator& group, std::vector<std::string>& warnings);

}  // namespace shardwright
