// The emulation's libcuda: the calls of the driver that the modules make.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <string_view>
#include <utility>

#include "runtime/device/cuda/copy_thread.h"
#include "tests/gpu/emulation/machine.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
struct CUevent_st {
  int gpu;
  std::shared_ptr<shardwright::emulation::Queue> queue;
  std::uint64_t position = 0;
};
// A module, and its one function, belong to the GPU on which it was loaded.
struct CUfunc_st {
  int gpu;
};
struct CUmod_st {
  CUfunc_st function;
};
// NOLINTEND(readability-identifier-naming)

namespace shardwright::emulation {
namespace {

constexpr std::size_t kLargestAllocation = std::size_t{80} << 30;
constexpr std::uint32_t kStartOfFatBinary = 0xba55ed50;

std::atomic<bool> is_initialized = false;

CUresult health_of(int gpu) {
  return has_failed(gpu) ? CUDA_ERROR_ECC_UNCORRECTABLE : CUDA_SUCCESS;
}

void* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::shared_ptr<Queue> queue_on_current_gpu(CUstream stream) {
  std::shared_ptr<Queue> queue = queue_of(stream);
  if (queue->gpu != current_gpu()) violation("a stream of another GPU than the current one");
  return queue;
}

CUresult enqueue(Queue& queue, Event event, std::function<void()> work) {
  if (has_failed(queue.gpu)) return health_of(queue.gpu);
  queue.waiting.push_back({[gpu = queue.gpu, fails = is_to_fail(event), work = std::move(work)] {
    fails ? fail_gpu(gpu) : work();
    return true;
  }});
  return CUDA_SUCCESS;
}

CUresult finish(Lock& lock, const std::shared_ptr<Queue>& queue, std::uint64_t position) {
  wait_until(lock, [&] { return queue->advance(position); });
  return health_of(queue->gpu);
}

// Real allocation and release may wait for every kernel, and those of NCCL wait for other ranks.
void wait_for_nccl(Lock& lock) {
  for (const auto& queue : queues_on(current_gpu())) {
    wait_until(lock, [&] {
      return std::ranges::none_of(queue->waiting, &Work::waits_for_peers) ||
             queue->advance(queue->end());
    });
  }
}

CUresult allocate_for(void** address, std::size_t size, Event event) {
  Lock lock = enter();
  wait_for_nccl(lock);
  if (has_failed(current_gpu())) return health_of(current_gpu());
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (is_to_fail(event) || size > kLargestAllocation) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = allocate(size, event == Event::pinning ? kPinned : current_gpu());
  return CUDA_SUCCESS;
}

CUresult release_after_nccl(void* address, bool is_pinned) {
  Lock lock = enter();
  if (has_failed(current_gpu())) return health_of(current_gpu());
  release(address, is_pinned);
  wait_for_nccl(lock);
  return CUDA_SUCCESS;
}

/// A kernel may read only the allocation of its source, and write only that of its target.
struct CheckedMemory {
  template <class Word>
  static std::byte* at(const Allocation& allocation, const std::byte* address) {
    if (reinterpret_cast<std::uintptr_t>(address) % sizeof(Word) != 0) {
      violation("a kernel uses a misaligned address");
    }
    return allocation.at(address, sizeof(Word));
  }
  template <class Word>
  Word load(const std::byte* address) const {
    Word word;
    std::memcpy(&word, at<Word>(*source, address), sizeof word);
    return word;
  }
  template <class Word>
  void store(std::byte* address, Word word) const {
    std::memcpy(at<Word>(*target, address), &word, sizeof word);
  }

  Held source;
  Held target;
};

std::pair<const char*, const char*> name_and_text(CUresult code) {
  switch (code) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"};
    case CUDA_ERROR_NO_DEVICE:
      return {"CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"};
    case CUDA_ERROR_INVALID_DEVICE:
      return {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"};
    case CUDA_ERROR_ECC_UNCORRECTABLE:
      return {"CUDA_ERROR_ECC_UNCORRECTABLE", "uncorrectable ECC error encountered"};
    case CUDA_ERROR_JIT_COMPILATION_DISABLED:
      return {"CUDA_ERROR_JIT_COMPILATION_DISABLED", "PTX JIT compilation was disabled"};
    default:
      return {"CUDA_ERROR_UNKNOWN", "unknown error"};
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

CUresult cuGetErrorName(CUresult code, const char** name) {
  *name = name_and_text(code).first;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = name_and_text(code).second;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 12000;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
  is_initialized = gpu_count() > 0;
  return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int* count) {
  *count = gpu_count();
  return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  std::strncpy(name, "emulation", room);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  std::memcpy(uuid->bytes, &device, sizeof device);
  return CUDA_SUCCESS;
}

// A context is its GPU's number plus one.
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = static_cast<CUcontext>(pointer_to(device + 1));
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  gpu_stack().push_back(static_cast<int>(reinterpret_cast<std::intptr_t>(context) - 1));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  cuDevicePrimaryCtxRetain(context, current_gpu());
  gpu_stack().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  Lock lock = enter();
  const auto queues = queues_on(current_gpu());
  wait_until(lock, [&] {
    return std::ranges::count_if(queues, [](auto& q) { return !q->advance(q->end()); }) == 0;
  });
  return health_of(current_gpu());
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, std::size_t size) {
  void* made = nullptr;
  const CUresult code = allocate_for(&made, size, Event::allocation);
  *address = reinterpret_cast<CUdeviceptr>(made);
  return code;
}
CUresult cuMemHostAlloc(void** address, std::size_t size, unsigned) {
  return allocate_for(address, size, Event::pinning);
}
CUresult cuMemFree_v2(CUdeviceptr address) {
  return release_after_nccl(pointer_to(address), false);
}
CUresult cuMemFreeHost(void* address) { return release_after_nccl(address, true); }

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  const Lock lock = enter();
  if (!has_failed(current_gpu())) *stream = create_stream();
  return health_of(current_gpu());
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  const Lock lock = enter();
  destroy_stream(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  Lock lock = enter();
  const std::shared_ptr<Queue> queue = queue_of(stream);
  return finish(lock, queue, queue->end());
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  const Lock lock = enter();
  if (!has_failed(current_gpu())) *event = new CUevent_st{current_gpu()};
  return health_of(current_gpu());
}

CUresult cuEventDestroy_v2(CUevent event) {
  const Lock lock = enter();
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Lock lock = enter();
  event->queue = queue_of(stream);
  if (event->queue->gpu != event->gpu) violation("an event and a stream of different GPUs");
  event->position = event->queue->end();
  // The host learns of a failure only here, by which time the GPU has dropped its work.
  if (has_failed(event->gpu)) event->queue->advance(event->position);
  return health_of(event->gpu);
}

CUresult cuEventQuery(CUevent event) {
  const Lock lock = enter();
  if (event->queue && !event->queue->advance(event->position)) return CUDA_ERROR_NOT_READY;
  return health_of(event->gpu);
}

CUresult cuEventSynchronize(CUevent event) {
  Lock lock = enter();
  return event->queue ? finish(lock, event->queue, event->position) : health_of(event->gpu);
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, std::size_t size, CUstream stream) {
  const Lock lock = enter();
  const std::shared_ptr<Queue> queue = queue_on_current_gpu(stream);
  const Held source_memory = find_memory(pointer_to(source), queue->gpu, true);
  const Held target_memory = find_memory(pointer_to(target), queue->gpu, true);
  const std::byte* from = source_memory->at(pointer_to(source), size);
  std::byte* to = target_memory->at(pointer_to(target), size);
  if (from < to + size && to < from + size) violation("a copy between ranges that overlap");
  return enqueue(*queue, Event::copy,
                 [source_memory, target_memory, from, to, size] { std::memcpy(to, from, size); });
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* rows, CUstream stream) {
  const Lock lock = enter();
  if (rows->srcMemoryType != CU_MEMORYTYPE_UNIFIED ||
      rows->dstMemoryType != CU_MEMORYTYPE_UNIFIED ||
      rows->srcXInBytes + rows->srcY + rows->dstXInBytes + rows->dstY != 0 || rows->Height == 0) {
    violation("a copy of rows that is not emulated");
  }
  const auto [near, far] = std::minmax(rows->srcPitch, rows->dstPitch);
  if (near < rows->WidthInBytes || far > INT32_MAX) violation("a pitch that a GPU does not take");
  const std::shared_ptr<Queue> queue = queue_on_current_gpu(stream);
  const Held source = find_memory(pointer_to(rows->srcDevice), queue->gpu, true);
  const Held target = find_memory(pointer_to(rows->dstDevice), queue->gpu, true);
  if (source->gpu != kPinned && target->gpu != kPinned)
    violation("a copy of rows within a GPU, which may fail for any pitch of ours");
  const auto span = [&](std::size_t pitch) {
    return (rows->Height - 1) * pitch + rows->WidthInBytes;
  };
  const std::byte* from = source->at(pointer_to(rows->srcDevice), span(rows->srcPitch));
  std::byte* to = target->at(pointer_to(rows->dstDevice), span(rows->dstPitch));
  return enqueue(*queue, Event::copy, [source, target, from, to, how = *rows] {
    for (std::size_t row = 0; row < how.Height; ++row)
      std::memcpy(to + row * how.dstPitch, from + row * how.srcPitch, how.WidthInBytes);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, std::size_t size,
                         CUstream stream) {
  const Lock lock = enter();
  const std::shared_ptr<Queue> queue = queue_on_current_gpu(stream);
  const Held memory = find_memory(pointer_to(target), queue->gpu, false);
  std::byte* to = memory->at(pointer_to(target), size);
  return enqueue(*queue, Event::copy, [memory, to, value, size] { std::memset(to, value, size); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (std::memcmp(image, &kStartOfFatBinary, sizeof kStartOfFatBinary) != 0)
    violation("a module that nvcc has not made");
  // Together these leave a real driver, too, with no code that it may load.
  if (std::getenv("CUDA_FORCE_PTX_JIT") != nullptr &&
      std::getenv("CUDA_DISABLE_PTX_JIT") != nullptr)
    return CUDA_ERROR_JIT_COMPILATION_DISABLED;
  *module = new CUmod_st{CUfunc_st{current_gpu()}};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (std::string_view(name) != "shardwright_copy") violation("a kernel that is not emulated");
  *function = &module->function;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void**) {
  const Lock lock = enter();
  if (kernel == nullptr || kernel->gpu != current_gpu())
    violation("a kernel that has not been loaded on this GPU");
  if (grid_x == 0 || grid_x > INT32_MAX || block_x == 0 || block_x > 1024 ||
      grid_y * grid_z * block_y * block_z != 1) {
    violation("a grid that a GPU or the kernel does not take");
  }
  const std::shared_ptr<Queue> queue = queue_on_current_gpu(stream);
  const auto& job = *static_cast<const cuda::CopyJob*>(arguments[0]);
  const CheckedMemory memory{find_memory(job.source, queue->gpu, false),
                             find_memory(job.target, queue->gpu, false)};
  return enqueue(*queue, Event::kernel, [job, memory, threads = std::int64_t{grid_x} * block_x] {
    // Backwards, since nothing may depend on the order of threads.
    for (std::int64_t thread = threads; thread-- > 0;) {
      cuda::run_copy_thread(job, thread, threads, memory);
    }
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace shardwright::emulation
