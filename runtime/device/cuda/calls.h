#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/device/cuda/api.h"
#include "runtime/device/driver.h"

// What the CUDA and NCCL modules share.
namespace shardwright::cuda {

inline std::string describe(Result code) {
  const char* text = nullptr;
  const char* name = nullptr;
  if (api().cuGetErrorString(code, &text) != kSuccess ||
      api().cuGetErrorName(code, &name) != kSuccess) {
    return "CUDA error " + std::to_string(code);
  }
  return std::string(text) + " (" + name + ")";
}

/// `action` completes "cannot ...".
inline void check(Result code, const char* action, int gpu) {
  if (code == kSuccess) return;
  const std::string message =
      std::string("cannot ") + action + " on cuda:" + std::to_string(gpu) + ": " + describe(code);
  if (code == kOutOfMemory) throw OutOfDeviceMemory(message);
  throw Error(message);
}

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

/// The driver's handle for the GPU of that number.
inline int device_numbered(int gpu) {
  int device = 0;
  check(api().cuInit(0), "start work", gpu);
  check(api().cuDeviceGet(&device, gpu), "start work", gpu);
  return device;
}

/// Makes a GPU the thread's current one for a while, and then leaves the thread as it was.
class CurrentGpu {
 public:
  explicit CurrentGpu(int gpu) {
    check(api().cuCtxPushCurrent_v2(context_of(gpu)), "start work", gpu);
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    CUctx_st* popped = nullptr;
    api().cuCtxPopCurrent_v2(&popped);
  }

 private:
  /// The primary context, which the runtime, NCCL and PyTorch use too. It is never released.
  static CUctx_st* context_of(int gpu) {
    static std::mutex mutex;
    static auto& contexts = *new std::map<int, CUctx_st*>;  // Tensors are also freed during exit.
    const std::lock_guard lock(mutex);
    CUctx_st*& context = contexts[gpu];
    if (context == nullptr)
      check(api().cuDevicePrimaryCtxRetain(&context, device_numbered(gpu)), "start work", gpu);
    return context;
  }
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
  void operator()(CUstream_st* stream) const {
    release_on(gpu, [=] { return api().cuStreamDestroy_v2(stream); });
  }
  void operator()(CUevent_st* event) const {
    release_on(gpu, [=] { return api().cuEventDestroy_v2(event); });
  }
};
using OwnedStream = std::unique_ptr<CUstream_st, Destroy>;
using OwnedEvent = std::unique_ptr<CUevent_st, Destroy>;

/// One that does not wait for the default stream.
inline OwnedStream make_stream(int gpu) {
  const CurrentGpu current(gpu);
  CUstream_st* stream = nullptr;
  check(api().cuStreamCreate(&stream, kNonBlockingStream), "create a stream", gpu);
  return {stream, Destroy{gpu}};
}

/// One on which a thread sleeps instead of spinning.
inline OwnedEvent make_event(int gpu) {
  const CurrentGpu current(gpu);
  CUevent_st* event = nullptr;
  check(api().cuEventCreate(&event, kBlockingEvent | kUntimedEvent), "create an event", gpu);
  return {event, Destroy{gpu}};
}

}  // namespace shardwright::cuda
