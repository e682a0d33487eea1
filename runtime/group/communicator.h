#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/group/channel.h"
#include "runtime/group/outcome.h"

namespace shardwright {

/// Keeps ranks in step by rounds: each rank sends the outcome of its work to rank 0, which answers
/// all alike. So an error reaches every rank with its cause, and a silent rank is known by name.
class Communicator {
 public:
  using Work = std::function<std::string()>;
  using Decide = std::function<std::string(std::vector<std::string>&)>;

  /// No channel means a group of one.
  explicit Communicator(std::unique_ptr<Channel> channel = nullptr);

  int rank() const { return channel_ ? channel_->rank() : 0; }
  int size() const { return channel_ ? channel_->size() : 1; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  /// Of a group of several ranks only.
  Channel& channel() { return *channel_; }

  /// Collective. Runs `work` on every rank and `decide` on rank 0, which gets their results by
  /// rank, and returns the decision. If either throws anywhere, this throws everywhere. `phase`
  /// completes "while ..." in messages. Whatever may fail on one rank alone belongs in a round.
  std::string round(std::string_view phase, const Work& work, const Decide& decide);
  /// Collective. A round without results.
  void together(std::string_view phase, const std::function<void()>& work);
  /// Collective. Every rank's result, by rank.
  std::vector<std::string> all_gather(std::string_view phase, const Work& work);

  /// For long work to call as it makes progress: extends this rank's deadline, and throws if the
  /// round has already failed elsewhere.
  void pulse();
  /// Waits for an operation that all ranks are known to have entered.
  void wait(std::string_view phase, Pending& pending);

 private:
  using Clock = std::chrono::steady_clock;

  Outcome lead(std::string_view phase, Outcome own, const Decide& decide);
  Outcome follow(std::string_view phase, const Outcome& own);
  bool take_message();
  void send_heartbeat_if_due();
  void send_to_others(const Outcome& outcome);
  void flush(std::string_view phase);
  [[noreturn]] void give_up(std::string_view who, std::string_view phase);

  std::unique_ptr<Channel> channel_;
  std::chrono::milliseconds timeout_ = std::chrono::minutes(10);
  Clock::time_point last_heartbeat_ = Clock::now();
  std::uint64_t failed_rounds_ = 0;
  // Of the present round, by sender.
  std::vector<std::optional<Outcome>> outcomes_;
  std::vector<Clock::time_point> last_heard_;
  bool cancelled_ = false;
};

/// Pauses between polls: not at all at first, then for longer, so that a waiting rank leaves its
/// core to the ranks that it waits for.
class Backoff {
 public:
  void pause();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace shardwright
