// The only code that calls NCCL. It is built as a module, which is loaded when a group needs it.
#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/group/nccl/call_thread.h"
#include "runtime/group/transport/transport.h"

namespace shardwright::nccl {
namespace {

using namespace std::chrono_literals;

// How long to wait for a call that waits for other ranks and cannot be interrupted.
constexpr auto kPatience = 2s;
// An abort frees all that NCCL has set up on the GPU and the network.
constexpr auto kLongestAbort = 30s;

using Calls = std::function<Result(ncclComm*, CUstream_st*)>;

void check(Result code) {
  if (has_failed(code)) throw Error(describe(code));
}

// A group that lives until exit is destroyed after the CUDA runtime inside NCCL has shut down.
std::atomic<bool> is_exiting = false;

class NcclTransport final : public DeviceTransport {
 public:
  NcclTransport(const UniqueId& id, int rank, int size, int gpu)
      : NcclTransport(nullptr, per_thread_stream(), gpu) {
    is_own_ = true;
    stage_ = Stage::starting;
    call_ = start_call(link_, [link = link_, id, rank, size] {
      Config config;
      return api().ncclCommInitRankConfig(&link->communicator, size, id, rank, &config);
    });
  }

  // The handle of the per-thread stream means another stream on each of our threads. Nothing is
  // pending on the caller's when we are called, so one of our own does as well.
  NcclTransport(ncclComm* communicator, CUstream_st* stream, int gpu)
      : own_stream_(stream == per_thread_stream() ? cuda::make_stream(gpu) : nullptr),
        stream_(own_stream_ ? own_stream_.get() : stream),
        end_(cuda::make_event(gpu)) {
    link_->communicator = communicator;
    link_->gpu = gpu;
    [[maybe_unused]] static const int registered = std::atexit([] { is_exiting = true; });
  }

  ~NcclTransport() override {
    if (is_exiting || link_->is_stopped) return;
    if (stage_ != Stage::idle || (is_own_ && state_of(link_->communicator) != kSuccess)) {
      abort();
    } else if (is_own_) {
      // Aborting could lose what is still on its way to a peer, and destroying waits for the peers.
      on_another_thread([link = link_] {
        const cuda::CurrentGpu current(link->gpu);
        api().ncclCommDestroy(link->communicator);
      }).wait_for(kPatience);
    }
  }

  int gpu_index() const override { return link_->gpu; }

  bool is_ready() override {
    require_usable();
    if (!has_call_returned()) return false;
    if (stage_ == Stage::starting) stage_ = Stage::idle;
    return true;
  }

  std::unique_ptr<Pending> exchange(std::span<const Transfer> sends,
                                    std::span<const Transfer> receives) override {
    return start([sends = not_empty(sends), receives = not_empty(receives)](ncclComm* communicator,
                                                                            CUstream_st* stream) {
      for (const auto& [peer, bytes] : sends) {
        const Result code =
            api().ncclSend(bytes.data(), bytes.size(), Type::uint8, peer, communicator, stream);
        if (has_failed(code)) return code;
      }
      for (const auto& [peer, bytes] : receives) {
        const Result code =
            api().ncclRecv(bytes.data(), bytes.size(), Type::uint8, peer, communicator, stream);
        if (has_failed(code)) return code;
      }
      return kSuccess;
    });
  }

  std::unique_ptr<Pending> broadcast(std::span<std::byte> bytes, int root) override {
    return start([=](ncclComm* communicator, CUstream_st* stream) {
      if (bytes.empty()) return kSuccess;
      return api().ncclBroadcast(bytes.data(), bytes.data(), bytes.size(), Type::uint8, root,
                                 communicator, stream);
    });
  }

  std::unique_ptr<Pending> all_reduce(std::span<std::byte> bytes, DType dtype) override {
    return reduce(bytes, dtype, Reduction::sum);
  }
  std::unique_ptr<Pending> average(std::span<std::byte> bytes, DType dtype) override {
    return reduce(bytes, dtype, Reduction::average);
  }

  bool abort() noexcept override {
    link_->is_stopped = true;
    if (call_.valid()) {
      // A blocking communicator must not be freed under a call that is still using it. One that is
      // only starting has none of the caller's memory, and can be left to its thread.
      const bool is_over =
          call_.wait_for(kPatience) == std::future_status::ready ||
          (link_->is_aborting && call_.wait_for(kLongestAbort) == std::future_status::ready);
      if (!is_over) return stage_ == Stage::starting;
      call_ = {};
    }
    link_->abort();
    return true;
  }

 private:
  enum class Stage {
    idle,
    starting,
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

  static CUstream_st* per_thread_stream() {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<CUstream_st*>(cuda::kPerThreadStream);
  }

  static std::vector<Transfer> not_empty(std::span<const Transfer> transfers) {
    std::vector<Transfer> kept(transfers.begin(), transfers.end());
    std::erase_if(kept, [](const Transfer& transfer) { return transfer.bytes.empty(); });
    return kept;
  }

  static std::pair<Type, std::size_t> summed_type(DType dtype) {
    if (dtype == DType::float32) return {Type::float32, 4};
    if (dtype == DType::float64) return {Type::float64, 8};
    if (dtype == DType::int32) return {Type::int32, 4};
    if (dtype == DType::int64) return {Type::int64, 8};
    throw UsageError("only float32, float64, int32 and int64 can be summed across ranks");
  }

  std::unique_ptr<Pending> reduce(std::span<std::byte> bytes, DType dtype, Reduction reduction) {
    const std::pair<Type, std::size_t> element = summed_type(dtype);
    return start([=](ncclComm* communicator, CUstream_st* stream) {
      if (bytes.empty()) return kSuccess;
      return api().ncclAllReduce(bytes.data(), bytes.data(), bytes.size() / element.second,
                                 element.first, reduction, communicator, stream);
    });
  }

  std::unique_ptr<Pending> start(Calls calls) {
    require_usable();
    if (stage_ != Stage::idle) throw UsageError("an NCCL operation is still in flight");
    stage_ = Stage::queueing;
    call_ = start_call(link_, [calls = std::move(calls), link = link_, stream = stream_] {
      if (const Result code = api().ncclGroupStart(); has_failed(code)) return code;
      const Result code = calls(link->communicator, stream);
      const Result end = api().ncclGroupEnd();
      return has_failed(code) ? code : end;
    });
    return std::make_unique<Operation>(*this);
  }

  bool has_call_returned() try {
    if (call_.valid() && call_.wait_for(0s) != std::future_status::ready) return false;
    if (call_.valid()) call_.get();
    return true;
  } catch (const Error& error) {
    give_up(error.what());
  }

  bool advance() {
    require_usable();
    if (!has_call_returned()) return false;
    const cuda::CurrentGpu current(link_->gpu);
    if (stage_ == Stage::queueing) {
      expect(cuda::api().cuEventRecord(end_.get(), stream_));
      stage_ = Stage::running;
    }
    // In this order, because a kernel may also end for having failed.
    const bool has_ended = expect(cuda::api().cuEventQuery(end_.get()));
    if (const Result state = state_of(link_->communicator); has_failed(state))
      give_up(describe(state));
    if (has_ended) stage_ = Stage::idle;
    return has_ended;
  }

  void require_usable() const {
    if (link_->is_stopped)
      throw Error("the NCCL communicator was aborted after an earlier failure");
  }

  // Says whether the step is over.
  bool expect(cuda::Result code) {
    if (code != cuda::kSuccess && code != cuda::kNotReady)
      give_up("CUDA failed during an NCCL operation: " + cuda::describe(code));
    return code == cuda::kSuccess;
  }
  // A failed operation may never end by itself, and until it does, even freeing memory would wait
  // for it.
  [[noreturn]] void give_up(const std::string& cause) {
    abort();
    throw Error(cause + "; the communicator was aborted");
  }

  std::shared_ptr<Link> link_ = std::make_shared<Link>();
  bool is_own_ = false;
  /// Null if the stream is the caller's.
  cuda::OwnedStream own_stream_;
  CUstream_st* stream_;
  cuda::OwnedEvent end_;
  Stage stage_ = Stage::idle;
  std::future<void> call_;
};

}  // namespace

extern "C" void shardwright_describe_nccl(std::string& version, std::string& path) {
  int number = 0;
  check(api().ncclGetVersion(&number));
  version = std::to_string(number / 10000) + "." + std::to_string(number / 100 % 100) + "." +
            std::to_string(number % 100);
  if (number < kOldestVersion) throw Error("NCCL " + version + " is older than 2.14");
  path = api().library.file_of("ncclGetVersion");
}

extern "C" void shardwright_make_nccl_id(std::string& id) {
  UniqueId made{};
  check(api().ncclGetUniqueId(&made));
  id.assign(made.bytes.data(), made.bytes.size());
}

extern "C" DeviceTransport* shardwright_open_nccl(const std::string& id, int rank, int size,
                                                  int gpu_index) {
  UniqueId given{};
  if (id.size() != given.bytes.size()) throw UsageError("the NCCL id has the wrong size");
  id.copy(given.bytes.data(), id.size());
  return new NcclTransport(given, rank, size, gpu_index);
}

extern "C" DeviceTransport* shardwright_adopt_nccl(void* communicator, void* stream, int rank,
                                                   int size) {
  auto* const given = static_cast<ncclComm*>(communicator);
  if (given == nullptr) throw UsageError("the NCCL communicator is null");
  const Result state = state_of(given);
  check(state);
  if (state == kInProgress) {
    throw UsageError("the NCCL communicator is busy: wait until its state is ncclSuccess");
  }
  int its_rank = 0;
  int its_size = 0;
  int gpu = 0;
  check(api().ncclCommUserRank(given, &its_rank));
  check(api().ncclCommCount(given, &its_size));
  check(api().ncclCommCuDevice(given, &gpu));
  if (its_rank != rank || its_size != size) {
    throw UsageError("this is rank " + std::to_string(rank) + " of " + std::to_string(size) +
                     " in the group, but rank " + std::to_string(its_rank) + " of " +
                     std::to_string(its_size) + " in the NCCL communicator");
  }
  return new NcclTransport(given, static_cast<CUstream_st*>(stream), gpu);
}

}  // namespace shardwright::nccl
