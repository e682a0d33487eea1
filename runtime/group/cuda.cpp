#include <shardwright/cuda.h>

#include "runtime/device/gpu.h"
#include "runtime/group/communicator.h"

namespace shardwright {

Device cuda_device(int index) { return Device(&Gpu::open(index)); }

Device cuda_device(const Group& group) {
  Communicator& communicator = group.communicator();
  const int local_rank = communicator.topology().local_rank;
  Device device;
  communicator.together("choosing a GPU", [&] {
    const DeviceTransport* adopted = communicator.adopted_transport();
    device = cuda_device(adopted != nullptr ? adopted->gpu_index() : local_rank % Gpu::count());
  });
  return device;
}

void use_nccl(const Group& group, ncclComm* communicator, CUstream_st* stream) {
  group.communicator().adopt_nccl(communicator, stream);
}

}  // namespace shardwright
