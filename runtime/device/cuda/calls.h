#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include <shardwright/error.h>

// What the CUDA and NCCL modules share.
namespace shardwright::cuda {

/// `action` completes "cannot ...".
inline void check(cudaError_t code, const char* action, int gpu) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Or the caller's own next check would find it again.
  throw Error(std::string("cannot ") + action + " on cuda:" + std::to_string(gpu) + ": " +
              cudaGetErrorString(code) + " (" + cudaGetErrorName(code) + ")");
}

/// Makes a GPU the thread's current one for a while. cudaSetDevice() would not do: a thread that
/// has chosen none reports number 0, and going back there starts a context on that GPU, at some
/// hundred MB for each rank of the host.
class CurrentGpu {
 public:
  explicit CurrentGpu(int gpu) {
    static const auto push = driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
    static const auto pop = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
    pop_ = pop;
    check_driver(push(context_of(gpu)), gpu);
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    CUcontext popped = nullptr;
    pop_(&popped);
  }

 private:
  // Linking the driver's library would keep the module from loading, and saying why, without it.
  template <class Function>
  static Function* driver_function(const char* name) {
    constexpr unsigned kAsOfCuda12 = 12000;
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion(name, &function, kAsOfCuda12, cudaEnableDefault, nullptr);
    if (function == nullptr) throw Error(std::string("the NVIDIA driver has no ") + name);
    return reinterpret_cast<Function*>(function);
  }

  // The runtime gives the driver's errors the same numbers.
  static void check_driver(CUresult code, int gpu) {
    check(static_cast<cudaError_t>(code), "start work", gpu);
  }

  /// The primary context, which the runtime, NCCL and PyTorch use too. It is never released.
  static CUcontext context_of(int gpu) {
    static std::mutex mutex;
    static auto& contexts = *new std::map<int, CUcontext>;  // Tensors are also freed during exit.
    const std::lock_guard lock(mutex);
    CUcontext& context = contexts[gpu];
    if (context == nullptr) {
      CUdevice device = 0;
      check_driver(driver_function<decltype(cuDeviceGet)>("cuDeviceGet")(&device, gpu), gpu);
      check_driver(driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain")(
                       &context, device),
                   gpu);
    }
    return context;
  }

  decltype(cuCtxPopCurrent)* pop_;
};

/// For destructors. It fails only if the process is ending or the GPU has failed, and then what was
/// to be released is gone already.
template <class Release>
void release_on(int gpu, const Release& release) noexcept {
  try {
    const CurrentGpu current(gpu);
    check(release(), "release a resource", gpu);
  } catch (const Error&) {
    return;
  }
}

struct Destroy {
  int gpu = 0;
  void operator()(cudaStream_t stream) const {
    release_on(gpu, [=] { return cudaStreamDestroy(stream); });
  }
  void operator()(cudaEvent_t event) const {
    release_on(gpu, [=] { return cudaEventDestroy(event); });
  }
};
using OwnedStream = std::unique_ptr<CUstream_st, Destroy>;
using OwnedEvent = std::unique_ptr<CUevent_st, Destroy>;

/// One that does not wait for the default stream.
inline OwnedStream make_stream(int gpu) {
  const CurrentGpu current(gpu);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream", gpu);
  return {stream, Destroy{gpu}};
}

/// One on which a thread sleeps instead of spinning.
inline OwnedEvent make_event(int gpu) {
  const CurrentGpu current(gpu);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming),
        "create an event", gpu);
  return {event, Destroy{gpu}};
}

}  // namespace shardwright::cuda
