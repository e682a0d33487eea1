#pragma once

#include <mpi.h>
#include <nccl.h>

#include <shardwright/error.h>

#include "runtime/group/waiting/backoff.h"

namespace shardwright::test {

/// Collective. A communicator of all ranks and a stream, as a user's program would make them.
struct CallersNccl {
  CallersNccl(int gpu, bool is_blocking) {
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    ncclUniqueId id{};
    if (rank == 0) ncclGetUniqueId(&id);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    cudaSetDevice(gpu);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = is_blocking ? 1 : 0;
    ncclResult_t state = ncclCommInitRankConfig(&communicator, size, id, rank, &config);
    for (Backoff backoff; state == ncclInProgress;) {
      backoff.pause();
      ncclCommGetAsyncError(communicator, &state);
    }
    if (state != ncclSuccess) throw Error(ncclGetErrorString(state));
    ncclCommCount(communicator, &size);  // Older NCCLs complete the start only with such a call.
  }
  CallersNccl(const CallersNccl&) = delete;
  CallersNccl& operator=(const CallersNccl&) = delete;
  ~CallersNccl() {
    if (communicator != nullptr) ncclCommDestroy(communicator);
    cudaStreamDestroy(stream);
  }

  /// To be cleared once it is aborted.
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
};

}  // namespace shardwright::test
