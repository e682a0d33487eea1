#pragma once

#include <shardwright/device.h>
#include <shardwright/group.h>

// NCCL's and CUDA's own names for what ncclComm_t and cudaStream_t point to.
struct ncclComm;     // NOLINT(readability-identifier-naming)
struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace shardwright {

// CUDA and NCCL are loaded on first use. Where that fails or there is no GPU, these throw an Error
// that says why. A call that takes device tensors first waits for all earlier work on their GPU.

/// The GPU of that number, as CUDA counts them.
Device cuda_device(int index);

/// Collective. This rank's GPU: the one of use_nccl(), or else the one whose number is the rank's
/// position among the group's ranks on its host, modulo the number of GPUs.
Device cuda_device(const Group& group);

/// Collective. Makes the group move device memory through the caller's communicator and stream,
/// instead of starting its own. The communicator has the group's ranks in the same order. The
/// caller keeps both alive while the group is in use, and destroys them. If an operation on them
/// fails or passes its deadline, the communicator is aborted, and the error says so.
void use_nccl(const Group& group, ncclComm* communicator, CUstream_st* stream);

}  // namespace shardwright
