#pragma once

#include <mpi.h>

#include <shardwright/group.h>

namespace shardwright {

/// Collective over `communicator`. The group works on a duplicate, so the caller keeps its own and
/// may free it. The caller has initialised MPI and finalises it. Only async_save() calls MPI
/// from a thread of its own, and only under MPI_THREAD_MULTIPLE.
inline Group mpi_group(MPI_Comm communicator) {
  return detail::group_from_mpi_handle(MPI_Comm_c2f(communicator));
}

}  // namespace shardwright
