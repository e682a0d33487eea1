// The only code that links MPI. It is built as a module, which is loaded when a group needs it.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <vector>

#include <shardwright/error.h>

#include "runtime/group/transport/channel.h"

namespace shardwright {
namespace {

constexpr int kMessageTag = 0;
constexpr int kPayloadTag = 1;
// MPI 3 counts in int.
constexpr std::size_t kLargestCall = std::size_t{1} << 30;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error(std::string("MPI failed: ") + text.data());
}

bool is_done(MPI_Request& request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
  return done != 0;
}

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

// A rank that fails must not wait in MPI_Finalize for ranks that wait for it. Leaving without it
// makes the launcher end the job.
void finalize_on_success(int status, void*) {
  if (status == 0 && !is_finalized()) MPI_Finalize();
}

void initialize_if_nobody_has() {
  if (is_finalized()) throw UsageError("MPI has already been finalised");
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) return;
  int granted = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted));
  on_exit(finalize_on_success, nullptr);
}

class Requests final : public Pending {
 public:
  /// Calls `start(data, size, request)` for each stretch of `bytes` that one call can take.
  template <class Start>
  void start_in_parts(std::span<std::byte> bytes, const Start& start) {
    for (std::size_t at = 0; at < bytes.size(); at += kLargestCall) {
      const auto size = static_cast<int>(std::min(kLargestCall, bytes.size() - at));
      check(start(bytes.data() + at, size, add()));
    }
  }

  MPI_Request* add() { return &requests_.emplace_back(); }

  bool done() override {
    int done = 0;
    check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                      MPI_STATUSES_IGNORE));
    return done != 0;
  }

 private:
  std::vector<MPI_Request> requests_;
};

class MpiChannel final : public Channel {
 public:
  explicit MpiChannel(MPI_Comm parent) {
    if (parent == MPI_COMM_NULL) throw UsageError("the MPI communicator is null");
    check(MPI_Comm_dup(parent, &communicator_));
    check(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(communicator_, &rank_));
    check(MPI_Comm_size(communicator_, &size_));
  }
  /// For duplicate(), which gives it a communicator.
  MpiChannel(int rank, int size) : rank_(rank), size_(size) {}
  ~MpiChannel() override {
    if (!is_finalized()) MPI_Comm_free(&communicator_);
  }

  std::string_view name() const override { return "mpi"; }
  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void send(int receiver, std::shared_ptr<const std::string> bytes) override {
    Outgoing& outgoing = outgoing_.emplace_back(Outgoing{std::move(bytes)});
    check(MPI_Isend(outgoing.bytes->data(), static_cast<int>(outgoing.bytes->size()), MPI_BYTE,
                    receiver, kMessageTag, communicator_, &outgoing.request));
  }

  bool all_sent() override {
    while (!outgoing_.empty() && is_done(outgoing_.front().request)) outgoing_.pop_front();
    return outgoing_.empty();
  }

  std::optional<Message> receive() override {
    int found = 0;
    MPI_Message matched = MPI_MESSAGE_NULL;
    MPI_Status status;
    check(MPI_Improbe(MPI_ANY_SOURCE, kMessageTag, communicator_, &found, &matched, &status));
    if (found != 0) {
      int count = 0;
      check(MPI_Get_count(&status, MPI_BYTE, &count));
      Incoming& incoming =
          incoming_.emplace_back(Incoming{{status.MPI_SOURCE, std::string(count, '\0')}});
      check(
          MPI_Imrecv(incoming.message.bytes.data(), count, MPI_BYTE, &matched, &incoming.request));
    }
    if (incoming_.empty() || !is_done(incoming_.front().request)) return std::nullopt;
    Message message = std::move(incoming_.front().message);
    incoming_.pop_front();
    return message;
  }

  std::unique_ptr<Pending> exchange(std::span<const Transfer> sends,
                                    std::span<const Transfer> receives) override {
    auto requests = std::make_unique<Requests>();
    for (const Transfer& transfer : receives) {
      requests->start_in_parts(transfer.bytes, [&](std::byte* data, int size,
                                                   MPI_Request* request) {
        return MPI_Irecv(data, size, MPI_BYTE, transfer.peer, kPayloadTag, communicator_, request);
      });
    }
    for (const Transfer& transfer : sends) {
      requests->start_in_parts(transfer.bytes, [&](std::byte* data, int size,
                                                   MPI_Request* request) {
        return MPI_Isend(data, size, MPI_BYTE, transfer.peer, kPayloadTag, communicator_, request);
      });
    }
    return requests;
  }

  std::unique_ptr<Pending> broadcast(std::span<std::byte> bytes, int root) override {
    auto requests = std::make_unique<Requests>();
    requests->start_in_parts(bytes, [&](std::byte* data, int size, MPI_Request* request) {
      return MPI_Ibcast(data, size, MPI_BYTE, root, communicator_, request);
    });
    return requests;
  }

  std::unique_ptr<Pending> all_reduce(std::span<std::byte> bytes, DType dtype) override {
    MPI_Datatype type = dtype == DType::float32   ? MPI_FLOAT
                        : dtype == DType::float64 ? MPI_DOUBLE
                        : dtype == DType::int32   ? MPI_INT32_T
                                                  : MPI_INT64_T;
    int element = 0;
    check(MPI_Type_size(type, &element));
    auto requests = std::make_unique<Requests>();
    requests->start_in_parts(bytes, [&](std::byte* data, int size, MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, data, size / element, type, MPI_SUM, communicator_,
                            request);
    });
    return requests;
  }

  bool allows_threads() const override {
    int level = 0;
    check(MPI_Query_thread(&level));
    return level == MPI_THREAD_MULTIPLE;
  }

  std::unique_ptr<Pending> duplicate(std::unique_ptr<Channel>& copy) override {
    auto requests = std::make_unique<Requests>();
    auto made = std::make_unique<MpiChannel>(rank_, size_);
    check(MPI_Comm_idup(communicator_, &made->communicator_, requests->add()));
    copy = std::move(made);
    return requests;
  }

  // MPI_Finalize first of all deletes the attributes of MPI_COMM_SELF, with MPI still usable.
  void before_finalize(void (*hook)()) override {
    static std::atomic<void (*)()> registered = nullptr;
    if (registered.exchange(hook) == hook) return;
    const auto call = [](MPI_Comm, int, void* function, void*) {
      reinterpret_cast<void (*)()>(function)();
      return MPI_SUCCESS;
    };
    int key = MPI_KEYVAL_INVALID;
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, call, &key, nullptr));
    check(MPI_Comm_set_attr(MPI_COMM_SELF, key, reinterpret_cast<void*>(hook)));
  }

  bool abort() noexcept override { return false; }
  void end_job(int status) override { MPI_Abort(communicator_, status); }

 private:
  struct Outgoing {
    std::shared_ptr<const std::string> bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct Incoming {
    Message message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  std::deque<Outgoing> outgoing_;
  std::deque<Incoming> incoming_;
};

}  // namespace

extern "C" Channel* shardwright_open_mpi_channel(const int* communicator) {
  initialize_if_nobody_has();
  return new MpiChannel(communicator == nullptr ? MPI_COMM_WORLD : MPI_Comm_f2c(*communicator));
}

}  // namespace shardwright
