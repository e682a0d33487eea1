#pragma once

#include <memory>
#include <optional>

#include "runtime/group/mpi/library.h"
#include "runtime/group/transport/channel.h"

namespace shardwright {

/// Collective. A channel on a duplicate of the communicator that has this Fortran handle, or of the
/// world. Starts MPI if nobody has, and then finalises it at exit. A process has only one library.
std::unique_ptr<Channel> open_mpi_channel(const MpiLibrary& library, std::optional<int> handle);

}  // namespace shardwright
