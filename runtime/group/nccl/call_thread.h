#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <thread>
#include <utility>

#include "runtime/device/cuda/calls.h"
#include "runtime/group/nccl/api.h"

// Every NCCL call that starts something runs on a thread of its own, for two reasons.
//
// It may wait for other ranks. A caller's communicator may be a blocking one, and so is ours under
// NCCL_COMM_BLOCKING=1.
//
// If it does not wait, NCCL before 2.26 keeps the unfinished call in its thread's own variables,
// until the same thread makes another call on that communicator. Polling does not count. On the
// caller's thread, PyTorch's next collective would find those variables in use.
namespace shardwright::nccl {

inline bool has_failed(Result code) { return code != kSuccess && code != kInProgress; }

inline Result state_of(ncclComm* communicator) {
  Result state = kSuccess;
  const Result code = api().ncclCommGetAsyncError(communicator, &state);
  return code == kSuccess ? state : code;
}

inline std::string describe(Result code) {
  const std::string detail = api().ncclGetLastError(nullptr);
  return "NCCL failed: " + std::string(api().ncclGetErrorString(code)) +
         (detail.empty() ? "" : " (its last warning: " + detail + ")");
}

/// What a transport shares with its threads, which may outlive it.
struct Link {
  /// Belongs to the thread of a call while there is one. Null once it has been aborted.
  ncclComm* communicator = nullptr;
  int gpu = 0;
  /// Tells the thread of a call to abort the communicator as soon as it can.
  std::atomic<bool> is_stopped = false;
  std::atomic<bool> is_aborting = false;

  void abort() noexcept {
    if (communicator == nullptr) return;
    is_aborting = true;
    try {
      const cuda::CurrentGpu current(gpu);  // NCCL may make it the current one, and leave it so.
      api().ncclCommAbort(std::exchange(communicator, nullptr));
    } catch (const Error&) {
      api().ncclCommAbort(std::exchange(communicator, nullptr));  // The GPU itself has failed.
    }
  }
};

/// Unlike std::async's, this future does not wait when it is destroyed.
inline std::future<void> on_another_thread(std::function<void()> work) {
  std::packaged_task<void()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

/// Makes `call` on another thread, and sees it through there. If it fails or the link is stopped,
/// that thread aborts the communicator, and the future has an Error.
inline std::future<void> start_call(std::shared_ptr<Link> link, std::function<Result()> call) {
  return on_another_thread([link = std::move(link), call = std::move(call)] {
    const cuda::CurrentGpu current(link->gpu);
    Result code = call();
    // Some versions return success while their state still says that the call is under way.
    if (code == kSuccess) code = state_of(link->communicator);
    for (; code == kInProgress && !link->is_stopped; code = state_of(link->communicator))
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    int ranks = 0;  // Asking for them is what clears the thread's variables.
    if (code == kSuccess) code = api().ncclCommCount(link->communicator, &ranks);
    if (code == kSuccess && !link->is_stopped) return;
    const std::string cause = has_failed(code) ? describe(code) : "NCCL was stopped";
    link->abort();
    throw Error(cause);
  });
}

}  // namespace shardwright::nccl
