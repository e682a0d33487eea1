// The GPU behind runtime/device/driver.h. It is built as a module, which is loaded on first use.
#include <algorithm>
#include <array>

#include "runtime/device/cuda/calls.h"
#include "runtime/device/cuda/copy_job.h"
#include "runtime/device/driver.h"

namespace shardwright::cuda {
namespace {

constexpr std::int64_t kThreadsInBlock = 256;
// Several times what the largest GPU runs at once.
constexpr std::int64_t kMostBlocks = 4096;
// Every GPU takes rows that are this far apart.
constexpr std::int64_t kLargestPitch = INT32_MAX;

bool is_one_run(const CopyJob& job) {
  return !job.converts && job.axis_count == 1 && job.axes[0].source_stride == job.source_word &&
         job.axes[0].target_stride == job.source_word;
}

class CudaStream final : public Stream {
 public:
  CudaStream(int gpu, CUfunc_st* kernel)
      : gpu_(gpu), kernel_(kernel), stream_(make_stream(gpu)), end_(make_event(gpu)) {}
  // After an error, work may still be queued on buffers that are about to be used again.
  ~CudaStream() override {
    release_on(gpu_, [this] { return api().cuStreamSynchronize(stream_.get()); });
  }

  void copy(const std::byte* source, std::byte* target, std::int64_t size) override {
    if (size == 0) return;
    const CurrentGpu current(gpu_);
    check(api().cuMemcpyAsync(address_of(target), address_of(source), size, stream_.get()), "copy",
          gpu_);
  }

  void copy_rows(const Axis& rows, std::int64_t width, const std::byte* source,
                 std::byte* target) override {
    const auto [near, far] = std::minmax(rows.source_stride, rows.target_stride);
    if (rows.extent < 2 || near < width || far > kLargestPitch) {
      for (std::int64_t row = 0; row < rows.extent; ++row)
        copy(source + row * rows.source_stride, target + row * rows.target_stride, width);
      return;
    }
    const auto end = [](const std::byte* first, std::int64_t pitch) {
      return RowsEnd{.address = address_of(first), .pitch = static_cast<std::size_t>(pitch)};
    };
    const RowsCopy request{end(source, rows.source_stride), end(target, rows.target_stride),
                           static_cast<std::size_t>(width), static_cast<std::size_t>(rows.extent)};
    const CurrentGpu current(gpu_);
    check(api().cuMemcpy2DAsync_v2(&request, stream_.get()), "copy", gpu_);
  }

  void zero(std::byte* target, std::int64_t size) override {
    if (size == 0) return;
    const CurrentGpu current(gpu_);
    check(api().cuMemsetD8Async(address_of(target), 0, size, stream_.get()), "clear memory", gpu_);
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
    check(api().cuLaunchKernel(kernel_, blocks, 1, 1, kThreadsInBlock, 1, 1, 0, stream_.get(),
                               arguments, nullptr),
          "start a strided copy", gpu_);
  }

  void wait() override {
    const CurrentGpu current(gpu_);
    check(api().cuEventRecord(end_.get(), stream_.get()), "finish copying", gpu_);
    check(api().cuEventSynchronize(end_.get()), "finish copying", gpu_);
  }

 private:
  int gpu_;
  CUfunc_st* kernel_;
  OwnedStream stream_;
  OwnedEvent end_;
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int gpu) : gpu_(gpu) {
    const int device = device_numbered(gpu_);
    std::array<unsigned char, 16> uuid{};
    check(api().cuDeviceGetUuid_v2(uuid.data(), device), "read the GPU's identity", gpu_);
    for (const unsigned char byte : uuid) {
      identity_ += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    }
    load_kernel();
  }

  std::string identity() const override { return identity_; }
  const std::string& why_no_kernel() const override { return why_no_kernel_; }

  std::shared_ptr<std::byte> allocate(std::int64_t size) override {
    const CurrentGpu current(gpu_);
    Address data = 0;
    const std::string action = "allocate " + std::to_string(size) + " bytes";
    check(api().cuMemAlloc_v2(&data, std::max<std::int64_t>(size, 1)), action.c_str(), gpu_);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<std::byte*>(data), [gpu = gpu_, data](std::byte*) {
              release_on(gpu, [=] { return api().cuMemFree_v2(data); });
            }};
  }

  std::shared_ptr<std::byte> allocate_pinned(std::int64_t size) override {
    const CurrentGpu current(gpu_);
    void* data = nullptr;
    const std::string action = "pin " + std::to_string(size) + " bytes of host memory";
    check(api().cuMemHostAlloc(&data, std::max<std::int64_t>(size, 1), kPortableMemory),
          action.c_str(), gpu_);
    return {static_cast<std::byte*>(data), [gpu = gpu_, data](std::byte*) {
              release_on(gpu, [=] { return api().cuMemFreeHost(data); });
            }};
  }

  std::unique_ptr<Stream> make_stream() override {
    return std::make_unique<CudaStream>(gpu_, kernel_);
  }

  void synchronize() override {
    const CurrentGpu current(gpu_);
    check(api().cuCtxSynchronize(), "finish earlier work", gpu_);
  }

 private:
  // Loading a kernel at its first launch may wait for running ones, and NCCL's wait for peers.
  // Asking for the function loads it now.
  void load_kernel() {
    const CurrentGpu current(gpu_);
    if (copy_kernel_image() == nullptr) {
      why_no_kernel_ = "this build was made without nvcc";
      return;
    }
    CUmod_st* module = nullptr;
    Result code = api().cuModuleLoadData(&module, copy_kernel_image());
    if (code == kSuccess) code = api().cuModuleGetFunction(&kernel_, module, kCopyKernelName);
    if (code == kOutOfMemory) check(code, "load the copy kernel", gpu_);
    // The GPU may be older than the build, or the driver older than the build's toolkit.
    if (code != kSuccess) why_no_kernel_ = "the driver cannot load it: " + describe(code);
  }

  int gpu_;
  std::string identity_;
  CUfunc_st* kernel_ = nullptr;
  std::string why_no_kernel_;
};

}  // namespace

extern "C" void shardwright_list_gpus(GpuList& list) try {
  int version = 0;
  api().cuDriverGetVersion(&version);
  list.cuda_version = std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  int count = 0;
  Result code = api().cuInit(0);
  if (code == kSuccess) code = api().cuDeviceGetCount(&count);
  if (code != kSuccess) throw Error(describe(code));
  if (count == 0) throw Error("no CUDA-capable device is detected");
  for (int gpu = 0; gpu < count; ++gpu) {
    std::array<char, 256> name{};
    check(api().cuDeviceGetName(name.data(), name.size() - 1, device_numbered(gpu)),
          "read the GPU's name", gpu);
    list.names.emplace_back(name.data());
  }
} catch (const Error& error) {
  throw Error(std::string("there is no GPU to use: ") + error.what());
}

extern "C" Driver* shardwright_open_gpu(int index) { return new CudaDriver(index); }

}  // namespace shardwright::cuda
