// The GPU behind runtime/device/driver.h. It is built as a module, which is loaded on first use.
#include <algorithm>

#include "runtime/device/cuda/calls.h"
#include "runtime/device/cuda/copy_job.h"
#include "runtime/device/driver.h"

namespace shardwright::cuda {
namespace {

constexpr std::int64_t kThreadsInBlock = 256;
// Several times what the largest GPU runs at once.
constexpr std::int64_t kMostBlocks = 4096;

bool is_one_run(const CopyJob& job) {
  return !job.converts && job.axis_count == 1 && job.axes[0].source_stride == job.source_word &&
         job.axes[0].target_stride == job.source_word;
}

class CudaStream final : public Stream {
 public:
  explicit CudaStream(int gpu) : gpu_(gpu), stream_(make_stream(gpu)), end_(make_event(gpu)) {}
  // After an error, work may still be queued on buffers that are about to be used again.
  ~CudaStream() override {
    release_on(gpu_, [this] { return cudaStreamSynchronize(stream_.get()); });
  }

  void copy(const std::byte* source, std::byte* target, std::int64_t size) override {
    if (size == 0) return;
    const CurrentGpu current(gpu_);
    check(cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream_.get()), "copy", gpu_);
  }

  void zero(std::byte* target, std::int64_t size) override {
    if (size == 0) return;
    const CurrentGpu current(gpu_);
    check(cudaMemsetAsync(target, 0, size, stream_.get()), "clear memory", gpu_);
  }

  void copy_elements(std::span<const Axis> axes, const Conversion& conversion,
                     const std::byte* source, std::byte* target) override {
    CopyJob job = make_copy_job(axes, conversion, source, target);
    if (job.units == 0) return;
    if (is_one_run(job)) return copy(source, target, job.units * job.source_word);
    const auto blocks = static_cast<unsigned>(
        std::min(kMostBlocks, (job.units + kThreadsInBlock - 1) / kThreadsInBlock));
    void* arguments[] = {&job};
    const CurrentGpu current(gpu_);
    check(cudaLaunchKernel(copy_kernel(), dim3(blocks), dim3(kThreadsInBlock), arguments, 0,
                           stream_.get()),
          "start a strided copy", gpu_);
  }

  void wait() override {
    const CurrentGpu current(gpu_);
    check(cudaEventRecord(end_.get(), stream_.get()), "finish copying", gpu_);
    check(cudaEventSynchronize(end_.get()), "finish copying", gpu_);
  }

 private:
  int gpu_;
  OwnedStream stream_;
  OwnedEvent end_;
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int gpu) : gpu_(gpu) {
    const CurrentGpu current(gpu_);
    // Loading a kernel at its first launch may wait for running ones, and NCCL's wait for peers.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, copy_kernel()), "load the copy kernel", gpu_);
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, gpu_), "read the GPU's identity", gpu_);
    for (const unsigned char byte : properties.uuid.bytes) {
      identity_ += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    }
  }

  std::string identity() const override { return identity_; }

  std::shared_ptr<std::byte> allocate(std::int64_t size) override {
    const CurrentGpu current(gpu_);
    void* data = nullptr;
    const std::string action = "allocate " + std::to_string(size) + " bytes";
    check(cudaMalloc(&data, std::max<std::int64_t>(size, 1)), action.c_str(), gpu_);
    return own(data, cudaFree);
  }

  std::shared_ptr<std::byte> allocate_pinned(std::int64_t size) override {
    const CurrentGpu current(gpu_);
    void* data = nullptr;
    const std::string action = "pin " + std::to_string(size) + " bytes of host memory";
    check(cudaHostAlloc(&data, std::max<std::int64_t>(size, 1), cudaHostAllocPortable),
          action.c_str(), gpu_);
    return own(data, cudaFreeHost);
  }

  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CudaStream>(gpu_); }

  void synchronize() override {
    const CurrentGpu current(gpu_);
    check(cudaDeviceSynchronize(), "finish earlier work", gpu_);
  }

 private:
  std::shared_ptr<std::byte> own(void* data, cudaError_t (*release)(void*)) const {
    return {static_cast<std::byte*>(data), [gpu = gpu_, release](std::byte* owned) {
              release_on(gpu, [=] { return release(owned); });
            }};
  }

  int gpu_;
  std::string identity_;
};

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// CUDA has one error for a driver that is too old and for none at all.
std::string why_no_gpu(cudaError_t code) {
  int driver = 0;
  if (code != cudaErrorInsufficientDriver || cudaDriverGetVersion(&driver) != cudaSuccess) {
    return std::string(cudaGetErrorString(code)) + " (" + cudaGetErrorName(code) + ")";
  }
  if (driver == 0) return "no NVIDIA driver is installed";
  return "the NVIDIA driver supports CUDA " + version_text(driver) + ", and this build needs " +
         version_text(CUDART_VERSION);
}

}  // namespace

extern "C" int shardwright_count_gpus() {
  int count = 0;
  const cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaSuccess && count > 0) return count;
  throw Error("there is no GPU to use: " +
              why_no_gpu(code == cudaSuccess ? cudaErrorNoDevice : code));
}

extern "C" Driver* shardwright_open_gpu(int index) { return new CudaDriver(index); }

}  // namespace shardwright::cuda
