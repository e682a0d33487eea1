#include "tests/simulation/simulated_ranks.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "runtime/group/communicator.h"
#include "shard/fail.h"

namespace shardwright::test {
namespace {

// A longer message counts as sent only once it has been received.
constexpr std::size_t kLongestEager = 4096;
// Only the pages that are touched take memory.
constexpr std::size_t kStackSize = std::size_t{2} << 20;

// One end of a transfer, which waits for the other.
struct Posted {
  std::span<std::byte> bytes;
  std::shared_ptr<int> left_of_operation;
};

// Lets a few ranks run at a time. The others wait for a signal, since thousands of threads on
// futexes make each wake-up search a long list in the kernel. Use it under the network's mutex.
class Turns {
 public:
  explicit Turns(int ranks) : threads_(ranks), is_asleep_(ranks) {}

  void join(int rank, std::unique_lock<std::mutex>& lock) {
    const sigset_t signals = own_signal();
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    threads_[rank] = pthread_self();
    ++running_;
    ready_.push_back(rank);
    wait(lock);
  }
  /// Until wake(), and then the rank's turn.
  void sleep(int rank, std::unique_lock<std::mutex>& lock) {
    is_asleep_[rank] = true;
    wait(lock);
  }
  void wake(int rank) {
    if (!is_asleep_[rank]) return;
    is_asleep_[rank] = false;
    ready_.push_back(rank);
    start_next();
  }
  void give_up_turn() {
    --running_;
    start_next();
  }

 private:
  static constexpr int kRunningAtOnce = 2;

  static sigset_t own_signal() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGRTMIN);
    return signals;
  }

  void wait(std::unique_lock<std::mutex>& lock) {
    give_up_turn();
    lock.unlock();
    const sigset_t signals = own_signal();
    int number = 0;
    sigwait(&signals, &number);
    lock.lock();
  }

  void start_next() {
    for (; running_ < kRunningAtOnce && !ready_.empty(); ready_.pop_front()) {
      ++running_;
      pthread_kill(threads_[ready_.front()], SIGRTMIN);
    }
  }

  std::vector<pthread_t> threads_;
  std::vector<bool> is_asleep_;
  std::deque<int> ready_;
  int running_ = 0;
};

struct Mailbox {
  std::list<Channel::Message> messages;
  std::condition_variable woken;
  bool has_news = false;
  Traffic traffic;
  std::set<int> peers;
  // Those that have yet to take a long message from this rank.
  std::set<int> late_receivers;
};

// All members are under `mutex`.
struct Network {
  explicit Network(const Simulation& simulation)
      : simulation(simulation), turns(simulation.ranks), mailboxes(simulation.ranks) {}

  void wake(int rank) {
    mailboxes[rank].has_news = true;
    mailboxes[rank].woken.notify_one();
    turns.wake(rank);
  }

  void count(int sender, int receiver, std::size_t size) {
    for (const auto& [rank, peer] : {std::pair(sender, receiver), std::pair(receiver, sender)}) {
      ++mailboxes[rank].traffic.messages;
      mailboxes[rank].traffic.bytes += static_cast<std::int64_t>(size);
      mailboxes[rank].peers.insert(peer);
    }
  }

  void post(int sender, int receiver, bool is_send, const Posted& own) {
    const auto link = links.try_emplace({sender, receiver}).first;
    auto& [sends, receives] = link->second;
    (is_send ? sends : receives).push_back(own);
    if (sends.empty() || receives.empty()) return;
    if (sends.front().bytes.size() != receives.front().bytes.size())
      fail<Error>("a transfer from rank {} to rank {} has two sizes", sender, receiver);
    std::ranges::copy(sends.front().bytes, receives.front().bytes.begin());
    count(sender, receiver, own.bytes.size());
    for (std::list<Posted>* end : {&sends, &receives}) {
      --*end->front().left_of_operation;
      end->pop_front();
    }
    if (sends.empty() && receives.empty()) links.erase(link);
    wake(is_send ? receiver : sender);
  }

  std::unique_lock<std::mutex> lock_unless_ended() {
    std::unique_lock lock(mutex);
    if (!ending.empty()) fail<Error>("the job has ended");
    return lock;
  }

  const Simulation& simulation;
  Turns turns;
  std::mutex mutex;
  std::vector<Mailbox> mailboxes;
  // By sender and receiver: the sends, and the receives.
  std::map<std::pair<int, int>, std::pair<std::list<Posted>, std::list<Posted>>> links;
  std::string ending;
  /// For the ranks' other threads, which cannot take turns.
  std::vector<std::unique_ptr<Network>> duplicates;
};

class Operation final : public Pending {
 public:
  Operation(Network& network, std::shared_ptr<int> left)
      : network_(network), left_(std::move(left)) {}
  bool done() override {
    const auto lock = network_.lock_unless_ended();
    return *left_ == 0;
  }

 private:
  Network& network_;
  std::shared_ptr<int> left_;
};

class SimulatedChannel final : public Channel {
 public:
  SimulatedChannel(Network& network, int rank) : network_(network), rank_(rank) {}

  std::string_view name() const override { return "simulation"; }
  int rank() const override { return rank_; }
  int size() const override { return network_.simulation.ranks; }

  void send(int receiver, std::shared_ptr<const std::string> bytes) override {
    const auto lock = start_sending();
    network_.mailboxes[receiver].messages.push_back({rank_, *bytes});
    network_.count(rank_, receiver, bytes->size());
    if (bytes->size() > kLongestEager) network_.mailboxes[rank_].late_receivers.insert(receiver);
    network_.wake(receiver);
  }
  bool all_sent() override {
    const auto lock = network_.lock_unless_ended();
    return network_.mailboxes[rank_].late_receivers.empty();
  }
  int late_receiver() const override {
    const auto lock = network_.lock_unless_ended();
    return *network_.mailboxes[rank_].late_receivers.begin();
  }

  std::optional<Message> receive() override {
    const auto lock = network_.lock_unless_ended();
    std::list<Message>& messages = network_.mailboxes[rank_].messages;
    if (messages.empty()) return std::nullopt;
    Message message = std::move(messages.front());
    messages.pop_front();
    if (message.bytes.size() > kLongestEager) {
      network_.mailboxes[message.sender].late_receivers.erase(rank_);
      network_.wake(message.sender);
    }
    return message;
  }

  bool await_news() override {
    Mailbox& own = network_.mailboxes[rank_];
    std::unique_lock lock(network_.mutex);
    if (!network_.simulation.takes_turns) {
      own.woken.wait_for(lock, std::chrono::milliseconds(20), [&] { return own.has_news; });
    } else if (!own.has_news) {
      network_.turns.sleep(rank_, lock);
    }
    own.has_news = false;
    return true;
  }

  std::unique_ptr<Pending> exchange(std::span<const Transfer> sends,
                                    std::span<const Transfer> receives) override {
    const auto lock = start_sending();
    const auto left = std::make_shared<int>(sends.size() + receives.size());
    for (const Transfer& one : receives) network_.post(one.peer, rank_, false, {one.bytes, left});
    for (const Transfer& one : sends) network_.post(rank_, one.peer, true, {one.bytes, left});
    return std::make_unique<Operation>(network_, left);
  }

  std::unique_ptr<Pending> broadcast(std::span<std::byte>, int) override { refuse(); }
  std::unique_ptr<Pending> all_reduce(std::span<std::byte>, DType) override { refuse(); }
  std::unique_ptr<Pending> duplicate(std::unique_ptr<Channel>& copy) override {
    if (network_.simulation.takes_turns) refuse();
    const auto lock = network_.lock_unless_ended();
    if (network_.duplicates.size() == duplicated_)
      network_.duplicates.push_back(std::make_unique<Network>(network_.simulation));
    copy = std::make_unique<SimulatedChannel>(*network_.duplicates[duplicated_++], rank_);
    return std::make_unique<Operation>(network_, std::make_shared<int>(0));
  }
  bool allows_threads() const override { return true; }
  void before_finalize(void (*)()) override {}
  bool abort() noexcept override { return false; }

  void announce_end(const std::string& cause) noexcept override {
    const std::lock_guard lock(network_.mutex);
    if (!network_.ending.empty()) return;
    network_.ending = cause;
    for (int rank = 0; rank < size(); ++rank) network_.wake(rank);
  }
  void end_job(int) override { fail<Error>("the job has ended"); }

 private:
  [[noreturn]] static void refuse() { fail<UsageError>("this call is not simulated"); }

  std::unique_lock<std::mutex> start_sending() {
    if (network_.simulation.before_sending) network_.simulation.before_sending(rank_);
    return network_.lock_unless_ended();
  }

  Network& network_;
  int rank_;
  std::size_t duplicated_ = 0;
};

thread_local Channel* channel_of_this_thread = nullptr;

struct RankThread {
  static void* run(void* self) {
    auto& [network, body, rank, error, thread] = *static_cast<RankThread*>(self);
    if (std::unique_lock lock(network.mutex); network.simulation.takes_turns)
      network.turns.join(rank, lock);
    try {
      auto channel = std::make_unique<SimulatedChannel>(network, rank);
      channel_of_this_thread = channel.get();
      const GroupSetup setup{network.simulation.fan_out,
                             fmt::format("host{}", network.simulation.host_of(rank)),
                             /*watches_for_stalls=*/false};
      body(Group(std::make_shared<Communicator>(std::move(channel), setup)));
    } catch (...) {
      error = Outcome::of_current_exception().text;
    }
    if (const std::lock_guard lock(network.mutex); network.simulation.takes_turns)
      network.turns.give_up_turn();
    return nullptr;
  }

  Network& network;
  const std::function<void(const Group&)>& body;
  int rank = 0;
  std::string error;
  pthread_t thread{};
};

}  // namespace

void fall_silent() {
  // The channel throws once the job has ended.
  auto& channel = *channel_of_this_thread;
  while (true) {
    channel.all_sent();
    channel.await_news();
  }
}

SimulationResult simulate(const Simulation& simulation,
                          const std::function<void(const Group&)>& body) {
  Network network(simulation);
  // One mapping for all stacks, since a process may have only some 65,000.
  const std::size_t size = kStackSize * simulation.ranks;
  void* stacks = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) fail<Error>("no room for the stacks of {} ranks", simulation.ranks);
  madvise(stacks, size, MADV_NOHUGEPAGE);
  std::deque<RankThread> threads;
  for (int rank = 0; rank < simulation.ranks; ++rank) {
    threads.push_back({network, body, rank});
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, static_cast<char*>(stacks) + rank * kStackSize, kStackSize);
    const int code =
        pthread_create(&threads.back().thread, &attributes, RankThread::run, &threads.back());
    pthread_attr_destroy(&attributes);
    if (code == 0) continue;
    threads.pop_back();
    SimulatedChannel(network, rank).announce_end(fmt::format("no thread for rank {}", rank));
    break;
  }

  SimulationResult result;
  for (RankThread& one : threads) {
    pthread_join(one.thread, nullptr);
    result.errors.push_back(one.error);
  }
  munmap(stacks, size);
  for (const Mailbox& mailbox : network.mailboxes) {
    result.busiest = {std::max(result.busiest.messages, mailbox.traffic.messages),
                      std::max(result.busiest.bytes, mailbox.traffic.bytes),
                      std::max<std::int64_t>(result.busiest.peers, std::ssize(mailbox.peers))};
  }
  result.ending = network.ending;
  return result;
}

}  // namespace shardwright::test
