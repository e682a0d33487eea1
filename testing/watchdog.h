#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "testing/referee.h"

namespace shardwright::kit {

/// A thread on each rank that does all of the kit's talking, on a channel of its own. So it goes on
/// whatever the tests' thread is stuck in, and no test can receive its messages.
class Watchdog {
 public:
  /// Each activity gets `allowance`; zero means for ever. Call on the tests' thread.
  Watchdog(Channel& channel, Clock::duration allowance);
  ~Watchdog();

  /// From any thread.
  void report(Severity severity, std::string text);
  /// Collective. Waits for all ranks to reach `point`, starts the clock for the activity `next`,
  /// and returns the verdict on all ranks' findings since the last meeting.
  Message meet(std::string point, std::string next);
  void set_deadline(Clock::duration from_now);

 private:
  void run();
  void take(int sender, Message message);
  void check_on_referee();

  Channel& channel_;
  const Clock::duration allowance_;
  const pthread_t tests_thread_ = pthread_self();
  std::optional<Referee> referee_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Message> outbox_;
  std::string own_findings_;
  std::string activity_ = "The set-up of the program";
  std::optional<std::string> next_activity_;  // While at a meeting.
  Message verdict_;
  Clock::time_point deadline_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardwright::kit
