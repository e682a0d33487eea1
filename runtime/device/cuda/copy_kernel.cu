#include "runtime/device/cuda/copy_thread.h"

namespace shardwright::cuda {
namespace {

struct GpuMemory {
  template <class Word>
  __host__ __device__ Word load(const std::byte* address) const {
    return *reinterpret_cast<const Word*>(address);
  }
  template <class Word>
  __host__ __device__ void store(std::byte* address, Word word) const {
    *reinterpret_cast<Word*>(address) = word;
  }
};

static_assert(sizeof(CopyJob) <= 4096, "the limit on a kernel's arguments");

}  // namespace

// Without __grid_constant__, indexing the axes would copy the whole job to each thread's stack.
extern "C" __global__ void shardwright_copy(const __grid_constant__ CopyJob job) {
  run_copy_thread(job, std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x,
                  std::int64_t{gridDim.x} * blockDim.x, GpuMemory{});
}

}  // namespace shardwright::cuda
