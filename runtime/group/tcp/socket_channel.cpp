#include "runtime/group/tcp/socket_channel.h"

#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <set>
#include <thread>
#include <tuple>

#include "runtime/group/tcp/socket.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// A connection carries one lane in one direction. It starts with the receiver's secret and a Route.
enum class Lane : std::int32_t { messages, payload };

// Marks the length of a rank's last message, which says why the job cannot go on.
constexpr std::size_t kFarewell = std::size_t{1} << 63;
// How long such a message may take through the tree.
constexpr std::chrono::milliseconds kFarewellDelay(250);

// In a group of up to this size, connecting again would cost more than keeping the sockets.
constexpr int kMostKeptPeers = 8;

struct Route {
  std::int32_t peer = 0;
  Lane lane = Lane::messages;
  /// Of payload: how often the ranks had released their peers before.
  std::uint32_t generation = 0;
  bool operator<(const Route& other) const {
    return std::tie(peer, lane, generation) < std::tie(other.peer, other.lane, other.generation);
  }
};

struct Outflow {
  struct Part {
    std::span<const std::byte> rest;
    std::shared_ptr<const std::string> owner;
  };
  void add(std::shared_ptr<const std::string> bytes) {
    parts.push_back({bytes_of(*bytes), std::move(bytes)});
  }
  /// As much as the socket takes. Returns false once the connection has ended.
  bool write() {
    for (; !parts.empty(); parts.pop_front()) {
      if (!socket.write(parts.front().rest)) return false;
      if (!parts.front().rest.empty()) break;
    }
    return true;
  }

  Socket socket;
  std::deque<Part> parts;
};

// A string that fills as its bytes arrive.
struct Inflow {
  Inflow(Socket from, std::size_t size) : socket(std::move(from)), bytes(size, '\0') {}
  bool read() {
    std::span<std::byte> rest = writable_bytes_of(bytes).subspan(filled);
    const bool is_open = socket.read(rest);
    filled = bytes.size() - rest.size();
    return is_open;
  }
  bool is_full() const { return filled == bytes.size(); }
  std::string expect(std::size_t size) {
    filled = 0;
    return std::exchange(bytes, std::string(size, '\0'));
  }

  Socket socket;
  std::string bytes;
  std::size_t filled = 0;
  /// Of messages: whether `bytes` are a length, or what it announced.
  bool is_length = true;
  bool is_farewell = false;
};

class Polled final : public Pending {
 public:
  explicit Polled(std::function<bool()> poll) : poll_(std::move(poll)) {}
  bool done() override { return poll_(); }

 private:
  std::function<bool()> poll_;
};

class TcpChannel final : public SocketChannel {
 public:
  explicit TcpChannel(bool is_local)
      : listener_(Socket::listen(is_local)), secret_(kSecretSize, '\0') {
    if (getentropy(secret_.data(), secret_.size()) != 0) fail<Error>("cannot draw a secret");
  }

  int port() const override { return listener_.port(); }
  const std::string& secret() const override { return secret_; }
  void join(int rank, std::vector<SocketAddress> ranks, std::unique_ptr<Channel> spare) override {
    rank_ = rank;
    ranks_ = std::move(ranks);
    spare_ = std::move(spare);
    // An exchange between all ranks takes a connection to each, and one from each.
    if (rlimit files{};
        getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < 16 * ranks_.size()) {
      files.rlim_cur = files.rlim_max;
      setrlimit(RLIMIT_NOFILE, &files);
    }
  }

  std::string_view name() const override { return "tcp"; }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(ranks_.size()); }

  void send(int receiver, std::shared_ptr<const std::string> bytes) override {
    Outflow& flow = outflow({receiver, Lane::messages});
    flow.add(std::make_shared<std::string>(encode_fixed(bytes->size())));
    flow.add(std::move(bytes));
    write(receiver, flow);
  }

  bool all_sent() override { return write_all(Lane::messages); }

  int late_receiver() const override {
    const auto is_waiting = [](const auto& flow) {
      return flow.first.lane == Lane::messages && !flow.second.parts.empty();
    };
    return std::ranges::find_if(outflows_, is_waiting)->first.peer;
  }

  std::optional<Message> receive() override {
    write_all(Lane::messages);
    if (arrived_.empty()) read_messages();
    if (arrived_.empty()) {
      if (has_ended()) fail_ended();
      return std::nullopt;
    }
    Message message = std::move(arrived_.front());
    arrived_.pop_front();
    return message;
  }

  void set_neighbours(std::span<const int> ranks) override {
    neighbours_.emplace(ranks.begin(), ranks.end());
  }

  std::unique_ptr<Pending> exchange(std::span<const Transfer> sends,
                                    std::span<const Transfer> receives) override {
    for (const Transfer& transfer : sends) {
      if (!transfer.bytes.empty())
        outflow({transfer.peer, Lane::payload, generation_}).parts.push_back({transfer.bytes});
    }
    for (const Transfer& transfer : receives) {
      if (!transfer.bytes.empty()) expected_[transfer.peer].push_back(transfer.bytes);
    }
    return std::make_unique<Polled>([this] {
      const bool is_sent = write_all(Lane::payload);
      return read_payload() && is_sent;
    });
  }

  // Along a binomial tree: counting from the root, a rank's sender is itself without its top bit.
  std::unique_ptr<Pending> broadcast(std::span<std::byte> bytes, int root) override {
    const int own = (rank_ - root + size()) % size();
    const auto top_bit = static_cast<int>(std::bit_floor(static_cast<unsigned>(own)));
    std::vector<Transfer> receives;
    std::vector<Transfer> sends;
    if (own > 0) receives.push_back({(own - top_bit + root) % size(), bytes});
    for (int stride = std::max(2 * top_bit, 1); own + stride < size(); stride *= 2)
      sends.push_back({(own + stride + root) % size(), bytes});
    return std::make_unique<Polled>(
        [this, sends, step = std::shared_ptr<Pending>(exchange({}, receives))]() mutable {
          if (!sends.empty() && step->done()) step = exchange(std::exchange(sends, {}), {});
          return sends.empty() && step->done();
        });
  }

  std::unique_ptr<Pending> all_reduce(std::span<std::byte> /*bytes*/, DType /*dtype*/) override {
    fail<UsageError>("only a group of MPI ranks can sum tensors");
  }

  // A faster rank may have connected again already, which the generation tells.
  void release_peers() override {
    if (size() <= kMostKeptPeers) return;
    const auto is_spent = [&](const auto& flow) {
      return flow.first.lane == Lane::payload && flow.first.generation == generation_;
    };
    std::erase_if(outflows_, is_spent);
    std::erase_if(inflows_, is_spent);
    ++generation_;
  }

  std::string own_address() const override { return ranks_[rank_].host; }
  bool allows_threads() const override { return spare_ != nullptr; }
  std::unique_ptr<Pending> duplicate(std::unique_ptr<Channel>& copy) override {
    copy = std::move(spare_);
    return std::make_unique<Polled>([] { return true; });
  }
  void before_finalize(void (* /*hook*/)()) override {}
  bool abort() noexcept override { return false; }
  void announce_end(const std::string& cause) noexcept override { hang_up(cause); }
  void end_job(int status) override { std::_Exit(status); }

 private:
  bool has_ended() {
    for (const int peer : gone_) {
      if (!end_ && (!neighbours_ || neighbours_->contains(peer))) end_ = absence_of(peer);
    }
    return end_.has_value();
  }

  std::string absence_of(int peer) const {
    return fmt::format("rank {} on {} has left the job, or cannot be reached from rank {}", peer,
                       printable(ranks_[peer].host), rank_);
  }

  // Tells the neighbours the cause, which they pass on, so that all ranks name the same one. Where
  // that does not get through, they still notice that this rank has gone.
  void hang_up(const std::string& cause) {
    const auto farewell =
        std::make_shared<const std::string>(encode_fixed(cause.size() | kFarewell) + cause);
    for (auto& [route, flow] : std::exchange(outflows_, {})) {
      if (route.lane != Lane::messages) continue;
      flow.add(farewell);
      flow.write();
    }
  }

  [[noreturn]] void fail_ended() {
    hang_up(*end_);
    throw Error(*end_);
  }

  // The peer may only have hung up because another rank has gone.
  [[noreturn]] void fail_lost(int peer) {
    const auto deadline = std::chrono::steady_clock::now() + kFarewellDelay;
    for (read_messages(); !has_ended() && std::chrono::steady_clock::now() < deadline;
         read_messages())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (!end_) end_ = absence_of(peer);
    fail_ended();
  }

  Outflow& outflow(Route route) {
    if (end_) fail_ended();
    if (const auto known = outflows_.find(route); known != outflows_.end()) return known->second;
    const SocketAddress& address = ranks_[route.peer];
    Outflow& flow = outflows_.emplace(route, Outflow{Socket::connect(address.host, address.port)})
                        .first->second;
    flow.add(std::make_shared<std::string>(
        address.secret + encode_fixed(Route{rank_, route.lane, route.generation})));
    return flow;
  }

  bool write(int peer, Outflow& flow) {
    if (!flow.write()) fail_lost(peer);
    return flow.parts.empty();
  }

  bool write_all(Lane lane) {
    bool is_done = true;
    for (auto& [route, flow] : outflows_)
      is_done = (route.lane != lane || write(route.peer, flow)) && is_done;
    return is_done;
  }

  void admit_callers() {
    while (auto caller = listener_.accept())
      callers_.emplace_back(std::move(*caller), kSecretSize + sizeof(Route));
    callers_.remove_if([&](Inflow& caller) {
      if (!caller.read()) return true;
      if (!caller.is_full()) return false;
      const std::string greeting = caller.expect(sizeof(std::size_t));
      if (greeting.starts_with(secret_))
        inflows_.emplace(
            BinaryReader(std::string_view(greeting).substr(kSecretSize)).fixed<Route>(),
            std::move(caller));
      return true;
    });
  }

  void read_messages() {
    admit_callers();
    std::vector<pollfd> polled;
    for (const auto& [route, flow] : inflows_) {
      const bool is_read = route.lane == Lane::messages && !gone_.contains(route.peer);
      polled.push_back({is_read ? flow.socket.descriptor() : -1, POLLIN});
    }
    poll(polled.data(), polled.size(), 0);
    auto state = polled.begin();
    for (auto& [route, flow] : inflows_) {
      if ((state++)->revents != 0) read_message(route.peer, flow);
    }
  }

  // Stops after one, so that a rank's last message is taken before its leaving is noticed.
  void read_message(int peer, Inflow& flow) {
    do {
      if (!flow.read()) gone_.insert(peer);
      if (!flow.is_full()) return;
      flow.is_length = !flow.is_length;
      if (!flow.is_length) {
        const auto length = BinaryReader(flow.bytes).fixed<std::size_t>();
        flow.is_farewell = (length & kFarewell) != 0;
        flow.expect(length & ~kFarewell);
      } else if (flow.is_farewell) {
        end_ = flow.expect(sizeof(std::size_t));
      } else {
        arrived_.push_back({peer, flow.expect(sizeof(std::size_t))});
      }
    } while (!flow.is_length);
  }

  bool read_payload() {
    admit_callers();
    for (auto& [peer, parts] : expected_) {
      const auto flow = inflows_.find({peer, Lane::payload, generation_});
      for (; flow != inflows_.end() && !parts.empty(); parts.pop_front()) {
        if (!flow->second.socket.read(parts.front())) fail_lost(peer);
        if (!parts.front().empty()) break;
      }
    }
    std::erase_if(expected_, [](const auto& of_peer) { return of_peer.second.empty(); });
    return expected_.empty();
  }

  Socket listener_;
  std::string secret_;
  int rank_ = 0;
  std::uint32_t generation_ = 0;
  std::vector<SocketAddress> ranks_;
  std::unique_ptr<Channel> spare_;
  std::map<Route, Outflow> outflows_;
  std::map<Route, Inflow> inflows_;
  /// Those that have yet to say who they are.
  std::list<Inflow> callers_;
  std::deque<Message> arrived_;
  std::map<int, std::deque<std::span<std::byte>>> expected_;
  /// Until they are set, all ranks count.
  std::optional<std::set<int>> neighbours_;
  /// The ranks whose connection for messages has ended.
  std::set<int> gone_;
  /// Why the job cannot go on.
  std::optional<std::string> end_;
};

}  // namespace

std::unique_ptr<SocketChannel> SocketChannel::listen(bool is_local) {
  return std::make_unique<TcpChannel>(is_local);
}

}  // namespace shardwright
