// The only code that links NCCL. It is built as a module, which is loaded when a group needs it.
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/device/cuda/calls.h"
#include "runtime/group/transport/transport.h"

namespace shardwright::cuda {
namespace {

using namespace std::chrono_literals;

// How long to wait for a call that waits for other ranks and cannot be interrupted.
constexpr auto kPatience = 2s;

using Calls = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

bool has_failed(ncclResult_t code) { return code != ncclSuccess && code != ncclInProgress; }

std::string describe(ncclResult_t code) {
  const std::string detail = ncclGetLastError(nullptr);
  return "NCCL failed: " + std::string(ncclGetErrorString(code)) +
         (detail.empty() ? "" : " (its last warning: " + detail + ")");
}

void check_nccl(ncclResult_t code) {
  if (has_failed(code)) throw Error(describe(code));
}

ncclResult_t state_of(ncclComm_t communicator) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t code = ncclCommGetAsyncError(communicator, &state);
  return code == ncclSuccess ? state : code;
}

ncclResult_t call_as_group(const Calls& calls, ncclComm_t communicator, cudaStream_t stream) {
  if (const ncclResult_t code = ncclGroupStart(); has_failed(code)) return code;
  const ncclResult_t code = calls(communicator, stream);
  const ncclResult_t end = ncclGroupEnd();
  return has_failed(code) ? code : end;
}

/// Unlike std::async's, this future does not wait when it is destroyed.
template <class Work>
auto on_another_thread(Work work) {
  std::packaged_task<std::invoke_result_t<Work>()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

// A group that lives until exit is destroyed after the CUDA runtime inside NCCL has shut down.
std::atomic<bool> is_exiting = false;

void watch_for_exit() {
  [[maybe_unused]] static const int registered = std::atexit([] { is_exiting = true; });
}

class NcclTransport final : public DeviceTransport {
 public:
  NcclTransport(const ncclUniqueId& id, int rank, int size, int gpu)
      : gpu_(gpu),
        own_stream_(make_stream(gpu)),
        stream_(own_stream_.get()),
        end_(make_event(gpu)) {
    const CurrentGpu current(gpu_);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    expect(ncclCommInitRankConfig(&communicator_, size, id, rank, &config));
    watch_for_exit();
  }

  NcclTransport(ncclComm_t communicator, cudaStream_t stream, int gpu)
      : gpu_(gpu), stream_(stream), end_(make_event(gpu)), communicator_(communicator) {
    watch_for_exit();
  }

  ~NcclTransport() override {
    if (is_exiting || communicator_ == nullptr) return;
    if (stage_ != Stage::idle || (own_stream_ && state_of(communicator_) != ncclSuccess)) {
      abort();
    } else if (own_stream_) {
      // Aborting could lose what is still on its way to a peer, and destroying waits for the peers.
      on_another_thread([gpu = gpu_, communicator = communicator_] {
        const CurrentGpu current(gpu);
        ncclCommDestroy(communicator);
      }).wait_for(kPatience);
    }
  }

  int gpu_index() const override { return gpu_; }

  bool is_ready() override {
    require_usable();
    return expect(state_of(communicator_));
  }

  std::unique_ptr<Pending> exchange(std::span<const Transfer> sends,
                                    std::span<const Transfer> receives) override {
    return start([sends = not_empty(sends), receives = not_empty(receives)](ncclComm_t communicator,
                                                                            cudaStream_t stream) {
      for (const auto& [peer, bytes] : sends) {
        const auto code =
            ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, communicator, stream);
        if (has_failed(code)) return code;
      }
      for (const auto& [peer, bytes] : receives) {
        const auto code =
            ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, communicator, stream);
        if (has_failed(code)) return code;
      }
      return ncclSuccess;
    });
  }

  std::unique_ptr<Pending> broadcast(std::span<std::byte> bytes, int root) override {
    return start([=](ncclComm_t communicator, cudaStream_t stream) {
      if (bytes.empty()) return ncclSuccess;
      return ncclBroadcast(bytes.data(), bytes.data(), bytes.size(), ncclUint8, root, communicator,
                           stream);
    });
  }

  std::unique_ptr<Pending> all_reduce(std::span<std::byte> bytes, DType dtype) override {
    return reduce(bytes, dtype, ncclSum);
  }
  std::unique_ptr<Pending> average(std::span<std::byte> bytes, DType dtype) override {
    return reduce(bytes, dtype, ncclAvg);
  }

  bool abort() noexcept override {
    *is_stopped_ = true;
    if (call_.valid()) {
      // A blocking communicator must not be freed under a call that is still using it.
      if (call_.wait_for(kPatience) != std::future_status::ready) return false;
      if (call_.get() == ncclInProgress) communicator_ = nullptr;
    }
    if (communicator_ == nullptr) return true;
    try {
      const CurrentGpu current(gpu_);  // NCCL may make it the current one, and leave it so.
      ncclCommAbort(std::exchange(communicator_, nullptr));
    } catch (const Error&) {
      ncclCommAbort(std::exchange(communicator_, nullptr));  // The GPU itself has failed.
    }
    return true;
  }

 private:
  enum class Stage {
    idle,
    queueing,  ///< NCCL is connecting to peers, and has not yet put the work on the stream.
    running,
  };

  class Operation final : public Pending {
   public:
    explicit Operation(NcclTransport& transport) : transport_(transport) {}
    bool done() override { return is_done_ = is_done_ || transport_.advance(); }

   private:
    NcclTransport& transport_;
    bool is_done_ = false;
  };

  static std::vector<Transfer> not_empty(std::span<const Transfer> transfers) {
    std::vector<Transfer> kept(transfers.begin(), transfers.end());
    std::erase_if(kept, [](const Transfer& transfer) { return transfer.bytes.empty(); });
    return kept;
  }

  static std::pair<ncclDataType_t, std::size_t> summed_type(DType dtype) {
    if (dtype == DType::float32) return {ncclFloat32, 4};
    if (dtype == DType::float64) return {ncclFloat64, 8};
    if (dtype == DType::int32) return {ncclInt32, 4};
    if (dtype == DType::int64) return {ncclInt64, 8};
    throw UsageError("only float32, float64, int32 and int64 can be summed across ranks");
  }

  std::unique_ptr<Pending> reduce(std::span<std::byte> bytes, DType dtype, ncclRedOp_t operation) {
    const std::pair<ncclDataType_t, std::size_t> element = summed_type(dtype);
    return start([=](ncclComm_t communicator, cudaStream_t stream) {
      if (bytes.empty()) return ncclSuccess;
      return ncclAllReduce(bytes.data(), bytes.data(), bytes.size() / element.second, element.first,
                           operation, communicator, stream);
    });
  }

  std::unique_ptr<Pending> start(Calls calls) {
    require_usable();
    if (stage_ != Stage::idle) throw UsageError("an NCCL operation is still in flight");
    const CurrentGpu current(gpu_);
    stage_ = Stage::queueing;
    if (own_stream_) {
      expect(call_as_group(calls, communicator_, stream_));
    } else {
      start_on_another_thread(std::move(calls));
    }
    return std::make_unique<Operation>(*this);
  }

  // The caller's communicator may be a blocking one, whose calls wait for peers to connect. If it
  // is not, older NCCLs keep the call's state in its thread, which must so see the call through.
  // The result is ncclInProgress if that thread has aborted the communicator.
  void start_on_another_thread(Calls calls) {
    call_ = on_another_thread([calls = std::move(calls), communicator = communicator_,
                               stream = stream_, gpu = gpu_, is_stopped = is_stopped_] {
      if (cudaSetDevice(gpu) != cudaSuccess) return ncclUnhandledCudaError;
      ncclResult_t code = call_as_group(calls, communicator, stream);
      for (; code == ncclInProgress && !*is_stopped; code = state_of(communicator)) {
        std::this_thread::sleep_for(20us);
      }
      if (code == ncclInProgress) ncclCommAbort(communicator);
      return code;
    });
  }

  bool advance() {
    require_usable();
    const CurrentGpu current(gpu_);
    if (call_.valid()) {
      if (call_.wait_for(0s) != std::future_status::ready) return false;
      expect(call_.get());
    }
    if (stage_ == Stage::queueing) {
      if (!expect(state_of(communicator_))) return false;
      expect(cudaEventRecord(end_.get(), stream_));
      stage_ = Stage::running;
    }
    // In this order, because a kernel may also end for having failed.
    const bool has_ended = expect(cudaEventQuery(end_.get()));
    expect(state_of(communicator_));
    if (has_ended) stage_ = Stage::idle;
    return has_ended;
  }

  void require_usable() const {
    if (*is_stopped_) throw Error("the NCCL communicator was aborted after an earlier failure");
  }

  // These say whether the step is over. A failed operation may never end by itself, and until it
  // does, even freeing memory would wait for it.
  bool expect(ncclResult_t code) {
    if (has_failed(code)) give_up(describe(code));
    return code == ncclSuccess;
  }
  bool expect(cudaError_t code) {
    if (code != cudaSuccess && code != cudaErrorNotReady) {
      give_up("CUDA failed during an NCCL operation: " + std::string(cudaGetErrorString(code)));
    }
    return code == cudaSuccess;
  }
  [[noreturn]] void give_up(const std::string& cause) {
    abort();
    throw Error(cause + "; the communicator was aborted");
  }

  int gpu_;
  /// Null if the communicator and stream are the caller's.
  OwnedStream own_stream_;
  cudaStream_t stream_;
  OwnedEvent end_;
  ncclComm_t communicator_ = nullptr;
  Stage stage_ = Stage::idle;
  std::future<ncclResult_t> call_;
  std::shared_ptr<std::atomic<bool>> is_stopped_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace

extern "C" void shardwright_make_nccl_id(std::string& id) {
  ncclUniqueId made{};
  check_nccl(ncclGetUniqueId(&made));
  id.assign(made.internal, sizeof made.internal);
}

extern "C" DeviceTransport* shardwright_open_nccl(const std::string& id, int rank, int size,
                                                  int gpu_index) {
  ncclUniqueId given{};
  if (id.size() != sizeof given.internal) throw UsageError("the NCCL id has the wrong size");
  std::memcpy(given.internal, id.data(), id.size());
  return new NcclTransport(given, rank, size, gpu_index);
}

extern "C" DeviceTransport* shardwright_adopt_nccl(void* communicator, void* stream, int rank,
                                                   int size) {
  auto* const given = static_cast<ncclComm_t>(communicator);
  if (given == nullptr) throw UsageError("the NCCL communicator is null");
  const ncclResult_t state = state_of(given);
  check_nccl(state);
  if (state == ncclInProgress) {
    throw UsageError("the NCCL communicator is busy: wait until its state is ncclSuccess");
  }
  int its_rank = 0;
  int its_size = 0;
  int gpu = 0;
  check_nccl(ncclCommUserRank(given, &its_rank));
  check_nccl(ncclCommCount(given, &its_size));
  check_nccl(ncclCommCuDevice(given, &gpu));
  if (its_rank != rank || its_size != size) {
    throw UsageError("this is rank " + std::to_string(rank) + " of " + std::to_string(size) +
                     " in the group, but rank " + std::to_string(its_rank) + " of " +
                     std::to_string(its_size) + " in the NCCL communicator");
  }
  return new NcclTransport(given, static_cast<cudaStream_t>(stream), gpu);
}

}  // namespace shardwright::cuda
