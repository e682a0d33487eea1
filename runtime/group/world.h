#pragma once

#include <shardwright/group.h>

namespace shardwright {

// Collective. Group::world() and the group of an MPI communicator's Fortran handle, with a timeout
// for the ranks to arrive in.
Group world_within(std::chrono::milliseconds timeout);
Group mpi_group_within(int handle, std::chrono::milliseconds timeout);

}  // namespace shardwright
