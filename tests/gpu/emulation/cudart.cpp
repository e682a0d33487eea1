// The emulation's libcudart: the calls that the tests make, as a user's program would. The product
// makes none. Like the real one, it passes them to the driver, whose errors have the same numbers.
#include <cuda_runtime_api.h>

#include "tests/gpu/emulation/machine.h"

namespace shardwright::emulation {
namespace {

cudaError_t as_runtime(CUresult code) { return static_cast<cudaError_t>(code); }
CUdeviceptr as_driver(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
extern "C" {

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = gpu_stack().empty() ? 0 : current_gpu();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  cuInit(0);
  if (gpu < 0 || gpu >= gpu_count()) return cudaErrorInvalidDevice;
  (gpu_stack().empty() ? gpu_stack().emplace_back() : gpu_stack().back()) = gpu;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, std::size_t size) {
  return as_runtime(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(address), size));
}
cudaError_t cudaHostAlloc(void** address, std::size_t size, unsigned flags) {
  return as_runtime(cuMemHostAlloc(address, size, flags));
}
cudaError_t cudaFree(void* address) { return as_runtime(cuMemFree(as_driver(address))); }
cudaError_t cudaFreeHost(void* address) { return as_runtime(cuMemFreeHost(address)); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return as_runtime(cuStreamCreate(stream, flags));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return as_runtime(cuStreamDestroy(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return as_runtime(cuStreamSynchronize(stream));
}
cudaError_t cudaDeviceSynchronize() { return as_runtime(cuCtxSynchronize()); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return as_runtime(cuEventCreate(event, flags));
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return as_runtime(cuEventRecord(event, stream));
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return as_runtime(cuEventQuery(event)); }

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind != cudaMemcpyDefault) violation("only cudaMemcpyDefault is emulated");
  return as_runtime(cuMemcpyAsync(as_driver(target), as_driver(source), size, stream));
}
cudaError_t cudaMemsetAsync(void* target, int value, std::size_t size, cudaStream_t stream) {
  return as_runtime(cuMemsetD8Async(as_driver(target), value, size, stream));
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace shardwright::emulation
