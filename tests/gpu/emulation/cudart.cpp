// The emulation's libcudart: the calls that the modules and the tests make.
#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <map>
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
// NOLINTEND(readability-identifier-naming)

namespace shardwright::emulation {
namespace {

constexpr std::size_t kLargestAllocation = std::size_t{80} << 30;

const void* registered_kernel = nullptr;

std::shared_ptr<Queue> queue_on_current_gpu(cudaStream_t stream) {
  std::shared_ptr<Queue> queue = queue_of(stream);
  if (queue->gpu != current_gpu()) violation("a stream of another GPU than the current one");
  return queue;
}

void enqueue(Queue& queue, Event event, std::function<void()> work) {
  queue.waiting.push_back({[&queue, fails = is_to_fail(event), work = std::move(work)] {
    if (fails) {
      queue.error = cudaErrorECCUncorrectable;
    } else {
      work();
    }
    return true;
  }});
}

cudaError_t finish(Lock& lock, const std::shared_ptr<Queue>& queue, std::uint64_t position) {
  wait_until(lock, [&] { return queue->advance(position); });
  return std::exchange(queue->error, cudaSuccess);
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

cudaError_t allocate_for(void** address, std::size_t size, Event event) {
  Lock lock = enter();
  wait_for_nccl(lock);
  if (is_to_fail(event) || size > kLargestAllocation) return cudaErrorMemoryAllocation;
  *address =
      size == 0 ? nullptr : allocate(size, event == Event::pinning ? kPinned : current_gpu());
  return cudaSuccess;
}

cudaError_t release_after_nccl(void* address, bool is_pinned) {
  Lock lock = enter();
  if (address != nullptr) release(address, is_pinned);
  wait_for_nccl(lock);
  return cudaSuccess;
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

CUresult get_device(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// A context is its GPU's number plus one.
CUresult retain_context(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(std::intptr_t{device} + 1);
  return CUDA_SUCCESS;
}

CUresult push_context(CUcontext context) {
  gpu_stack().push_back(static_cast<int>(reinterpret_cast<std::intptr_t>(context) - 1));
  return CUDA_SUCCESS;
}

CUresult pop_context(CUcontext* context) {
  retain_context(context, current_gpu());
  gpu_stack().pop_back();
  return CUDA_SUCCESS;
}

std::pair<const char*, const char*> name_and_text(cudaError_t code) {
  switch (code) {
    case cudaErrorMemoryAllocation:
      return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorNoDevice:
      return {"cudaErrorNoDevice", "no CUDA-capable device is detected"};
    case cudaErrorInvalidDevice:
      return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorECCUncorrectable:
      return {"cudaErrorECCUncorrectable", "uncorrectable ECC error encountered"};
    default:
      return {"cudaErrorUnknown", "unknown error"};
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

const char* cudaGetErrorName(cudaError_t code) { return name_and_text(code).first; }
const char* cudaGetErrorString(cudaError_t code) { return name_and_text(code).second; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  const std::map<std::string_view, void*> functions{
      {"cuDeviceGet", reinterpret_cast<void*>(get_device)},
      {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(retain_context)},
      {"cuCtxPushCurrent", reinterpret_cast<void*>(push_context)},
      {"cuCtxPopCurrent", reinterpret_cast<void*>(pop_context)}};
  *function = functions.contains(symbol) ? functions.at(symbol) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = gpu_count();
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = gpu_stack().empty() ? 0 : current_gpu();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= gpu_count()) return cudaErrorInvalidDevice;
  (gpu_stack().empty() ? gpu_stack().emplace_back() : gpu_stack().back()) = gpu;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {.name = "emulation"};
  std::memcpy(properties->uuid.bytes, &gpu, sizeof gpu);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, std::size_t size) {
  return allocate_for(address, size, Event::allocation);
}
cudaError_t cudaHostAlloc(void** address, std::size_t size, unsigned) {
  return allocate_for(address, size, Event::pinning);
}
cudaError_t cudaFree(void* address) { return release_after_nccl(address, false); }
cudaError_t cudaFreeHost(void* address) { return release_after_nccl(address, true); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  const Lock lock = enter();
  *stream = create_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Lock lock = enter();
  destroy_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock = enter();
  const std::shared_ptr<Queue> queue = queue_of(stream);
  return finish(lock, queue, queue->end());
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock = enter();
  const auto queues = queues_on(current_gpu());
  wait_until(lock, [&] {
    return std::ranges::count_if(queues, [](auto& q) { return !q->advance(q->end()); }) == 0;
  });
  // An error stays with its stream too, whose owner may be another thread.
  for (const auto& queue : queues) {
    if (queue->error != cudaSuccess && queue.use_count() > 2) return queue->error;
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st{current_gpu()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock = enter();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock = enter();
  event->queue = queue_of(stream);
  if (event->queue->gpu != event->gpu) violation("an event and a stream of different GPUs");
  event->position = event->queue->end();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock = enter();
  if (event->queue == nullptr) return cudaSuccess;
  if (!event->queue->advance(event->position)) return cudaErrorNotReady;
  return std::exchange(event->queue->error, cudaSuccess);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = enter();
  return event->queue == nullptr ? cudaSuccess : finish(lock, event->queue, event->position);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Lock lock = enter();
  if (kind != cudaMemcpyDefault) violation("only cudaMemcpyDefault is emulated");
  const std::shared_ptr<Queue> queue = queue_on_current_gpu(stream);
  const Held source_memory = find_memory(source, queue->gpu, true);
  const Held target_memory = find_memory(target, queue->gpu, true);
  const std::byte* from = source_memory->at(source, size);
  std::byte* to = target_memory->at(target, size);
  if (from < to + size && to < from + size) violation("a copy between ranges that overlap");
  enqueue(*queue, Event::copy,
          [source_memory, target_memory, from, to, size] { std::memcpy(to, from, size); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, std::size_t size, cudaStream_t stream) {
  const Lock lock = enter();
  const std::shared_ptr<Queue> queue = queue_on_current_gpu(stream);
  const Held memory = find_memory(target, queue->gpu, false);
  enqueue(*queue, Event::copy,
          [memory, to = memory->at(target, size), value, size] { std::memset(to, value, size); });
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {};
  return kernel == registered_kernel ? cudaSuccess : cudaErrorInvalidDeviceFunction;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t, cudaStream_t stream) {
  const Lock lock = enter();
  if (kernel != registered_kernel) violation("a kernel that is not emulated");
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024 ||
      grid.y * grid.z * block.y * block.z != 1) {
    violation("a grid that a GPU or the kernel does not take");
  }
  const std::shared_ptr<Queue> queue = queue_on_current_gpu(stream);
  const auto& job = *static_cast<const cuda::CopyJob*>(arguments[0]);
  const CheckedMemory memory{find_memory(job.source, queue->gpu, false),
                             find_memory(job.target, queue->gpu, false)};
  enqueue(*queue, Event::kernel, [job, memory, threads = std::int64_t{grid.x} * block.x] {
    // Backwards, since nothing may depend on the order of threads.
    for (std::int64_t thread = threads; thread-- > 0;) {
      cuda::run_copy_thread(job, thread, threads, memory);
    }
  });
  return cudaSuccess;
}

// What the code that nvcc adds to a module calls.

void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name, int, void*,
                            void*, void*, void*, int*) {
  if (std::strstr(name, "shardwright_copy") != nullptr) registered_kernel = host_function;
}
void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaPopCallConfiguration() { violation("<<<...>>> is not emulated"); }
void __cudaGetKernel() { violation("<<<...>>> is not emulated"); }
void __cudaLaunchKernel() { violation("<<<...>>> is not emulated"); }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace shardwright::emulation
