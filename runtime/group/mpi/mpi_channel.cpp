#include "runtime/group/mpi/mpi_channel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <vector>

#include <shardwright/error.h>

#include "runtime/group/mpi/abi.h"

namespace shardwright {
namespace {

constexpr int kMessageTag = 0;
constexpr int kPayloadTag = 1;
// MPI 3 counts in int.
constexpr std::size_t kLargestCall = std::size_t{1} << 30;

// MPI gives a meaning to a few addresses at which there is nothing.
template <class T>
T* special_address(std::uintptr_t number) {
  return reinterpret_cast<T*>(number);  // NOLINT(performance-no-int-to-ptr)
}

/// The process's MPI.
template <class Abi>
struct Mpi : mpi::Api<Abi> {
  using mpi::Api<Abi>::Api;

  void check(int code) const {
    if (code == mpi::kSuccess) return;
    std::array<char, mpi::kLongestError + 1> text{};
    int length = 0;
    this->error_string(code, text.data(), &length);
    throw Error(std::string("MPI failed: ") + text.data());
  }

  bool are_done(std::span<typename Abi::Handle> requests) const {
    int done = 0;
    check(this->testall(static_cast<int>(requests.size()), requests.data(), &done,
                        special_address<typename Abi::Status>(Abi::kIgnoreStatus)));
    return done != 0;
  }

  bool is_finalized() const {
    int flag = 0;
    this->finalized(&flag);
    return flag != 0;
  }

  void start_if_nobody_has() {
    if (is_finalized()) throw UsageError("MPI has already been finalised");
    int flag = 0;
    this->initialized(&flag);
    if (flag != 0) return;
    int granted = 0;
    check(this->init_thread(nullptr, nullptr, mpi::kThreadMultiple, &granted));
    on_exit(finalize_on_success, this);
  }

  // A rank that fails must not wait in MPI_Finalize for ranks that wait for it. Leaving without it
  // makes the launcher end the job.
  static void finalize_on_success(int status, void* self) {
    const Mpi& mpi = *static_cast<Mpi*>(self);
    if (status == 0 && !mpi.is_finalized()) mpi.finalize();
  }
};

template <class Abi>
class Requests final : public Pending {
 public:
  using Handle = typename Abi::Handle;

  explicit Requests(const Mpi<Abi>& mpi) : mpi_(mpi) {}

  /// Calls `start(data, size, request)` for each stretch of `bytes` that one call can take.
  template <class Start>
  void start_in_parts(std::span<std::byte> bytes, const Start& start) {
    for (std::size_t at = 0; at < bytes.size(); at += kLargestCall) {
      const auto size = static_cast<int>(std::min(kLargestCall, bytes.size() - at));
      mpi_.check(start(bytes.data() + at, size, add()));
    }
  }

  Handle* add() { return &requests_.emplace_back(); }
  bool done() override { return mpi_.are_done(requests_); }

 private:
  const Mpi<Abi>& mpi_;
  std::vector<Handle> requests_;
};

template <class Abi>
class MpiChannel final : public Channel {
 public:
  using Handle = typename Abi::Handle;

  MpiChannel(const Mpi<Abi>& mpi, Handle parent) : mpi_(mpi) {
    if (parent == mpi_.comm_null) throw UsageError("the MPI communicator is null");
    mpi_.check(mpi_.comm_dup(parent, &communicator_));
    mpi_.check(mpi_.comm_set_errhandler(communicator_, mpi_.errors_return));
    mpi_.check(mpi_.comm_rank(communicator_, &rank_));
    mpi_.check(mpi_.comm_size(communicator_, &size_));
  }
  /// For duplicate(), which gives it a communicator.
  MpiChannel(const Mpi<Abi>& mpi, int rank, int size) : mpi_(mpi), rank_(rank), size_(size) {}
  ~MpiChannel() override {
    if (!mpi_.is_finalized()) mpi_.comm_free(&communicator_);
  }

  std::string_view name() const override { return "mpi"; }
  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void send(int receiver, std::shared_ptr<const std::string> bytes) override {
    Outgoing& outgoing = outgoing_.emplace_back(Outgoing{receiver, std::move(bytes)});
    mpi_.check(mpi_.isend(outgoing.bytes->data(), static_cast<int>(outgoing.bytes->size()),
                          mpi_.byte, receiver, kMessageTag, communicator_, &outgoing.request));
  }

  bool all_sent() override {
    while (!outgoing_.empty() && mpi_.are_done({&outgoing_.front().request, 1}))
      outgoing_.pop_front();
    return outgoing_.empty();
  }

  int late_receiver() const override { return outgoing_.front().receiver; }

  std::optional<Message> receive() override {
    int found = 0;
    Handle matched{};
    typename Abi::Status status{};
    mpi_.check(
        mpi_.improbe(Abi::kAnySource, kMessageTag, communicator_, &found, &matched, &status));
    if (found != 0) {
      int count = 0;
      mpi_.check(mpi_.get_count(&status, mpi_.byte, &count));
      Incoming& incoming =
          incoming_.emplace_back(Incoming{Message{status.source, std::string(count, '\0')}});
      mpi_.check(mpi_.imrecv(incoming.message.bytes.data(), count, mpi_.byte, &matched,
                             &incoming.request));
    }
    if (incoming_.empty() || !mpi_.are_done({&incoming_.front().request, 1})) return std::nullopt;
    Message message = std::move(incoming_.front().message);
    incoming_.pop_front();
    return message;
  }

  std::unique_ptr<Pending> exchange(std::span<const Transfer> sends,
                                    std::span<const Transfer> receives) override {
    auto requests = std::make_unique<Requests<Abi>>(mpi_);
    const auto start_all = [&](std::span<const Transfer> transfers, auto* call) {
      for (const Transfer& transfer : transfers) {
        requests->start_in_parts(transfer.bytes, [&](std::byte* data, int size, Handle* request) {
          return call(data, size, mpi_.byte, transfer.peer, kPayloadTag, communicator_, request);
        });
      }
    };
    start_all(receives, mpi_.irecv);
    start_all(sends, mpi_.isend);
    return requests;
  }

  std::unique_ptr<Pending> broadcast(std::span<std::byte> bytes, int root) override {
    auto requests = std::make_unique<Requests<Abi>>(mpi_);
    requests->start_in_parts(bytes, [&](std::byte* data, int size, Handle* request) {
      return mpi_.ibcast(data, size, mpi_.byte, root, communicator_, request);
    });
    return requests;
  }

  std::unique_ptr<Pending> all_reduce(std::span<std::byte> bytes, DType dtype) override {
    const Handle type = dtype == DType::float32   ? mpi_.float32
                        : dtype == DType::float64 ? mpi_.float64
                        : dtype == DType::int32   ? mpi_.int32
                                                  : mpi_.int64;
    const auto element = static_cast<int>(size_of(dtype));
    auto requests = std::make_unique<Requests<Abi>>(mpi_);
    requests->start_in_parts(bytes, [&](std::byte* data, int size, Handle* request) {
      return mpi_.iallreduce(special_address<void>(Abi::kInPlace), data, size / element, type,
                             mpi_.sum, communicator_, request);
    });
    return requests;
  }

  bool allows_threads() const override {
    int level = 0;
    mpi_.check(mpi_.query_thread(&level));
    return level == mpi::kThreadMultiple;
  }

  std::unique_ptr<Pending> duplicate(std::unique_ptr<Channel>& copy) override {
    auto requests = std::make_unique<Requests<Abi>>(mpi_);
    auto made = std::make_unique<MpiChannel>(mpi_, rank_, size_);
    mpi_.check(mpi_.comm_idup(communicator_, &made->communicator_, requests->add()));
    copy = std::move(made);
    return requests;
  }

  // MPI_Finalize first of all deletes the attributes of MPI_COMM_SELF, with MPI still usable.
  void before_finalize(void (*hook)()) override {
    static std::atomic<void (*)()> registered = nullptr;
    if (registered.exchange(hook) == hook) return;
    const auto never_copy = [](Handle, int, void*, void*, void*, int* is_copied) {
      *is_copied = 0;
      return mpi::kSuccess;
    };
    const auto call = [](Handle, int, void* function, void*) {
      reinterpret_cast<void (*)()>(function)();
      return mpi::kSuccess;
    };
    int key = 0;
    mpi_.check(mpi_.comm_create_keyval(never_copy, call, &key, nullptr));
    mpi_.check(mpi_.comm_set_attr(mpi_.comm_self, key, reinterpret_cast<void*>(hook)));
  }

  bool abort() noexcept override { return false; }
  void end_job(int status) override { mpi_.abort(communicator_, status); }

 private:
  struct Outgoing {
    int receiver = 0;
    std::shared_ptr<const std::string> bytes;
    Handle request{};
  };
  struct Incoming {
    Message message;
    Handle request{};
  };

  const Mpi<Abi>& mpi_;
  Handle communicator_ = mpi_.comm_null;
  int rank_ = 0;
  int size_ = 0;
  std::deque<Outgoing> outgoing_;
  std::deque<Incoming> incoming_;
};

template <class Abi>
std::unique_ptr<Channel> open_channel(const SharedLibrary& library, std::optional<int> handle) {
  static Mpi<Abi> mpi(library);
  mpi.start_if_nobody_has();
  return std::make_unique<MpiChannel<Abi>>(
      mpi, handle ? mpi.communicator_numbered(*handle) : mpi.comm_world);
}

}  // namespace

std::unique_ptr<Channel> open_mpi_channel(const MpiLibrary& library, std::optional<int> handle) {
  return library.family == MpiLibrary::Family::open_mpi
             ? open_channel<mpi::OpenMpi>(library.symbols, handle)
             : open_channel<mpi::Mpich>(library.symbols, handle);
}

}  // namespace shardwright
