#pragma once

// runtime/group/waiting/ has what a rank needs while it works or waits for others: how to poll
// (backoff.h), a clock for deadlines (awake_clock.h), progress to show (progress.h), signals that
// must wait for a commit (deferred_signals.h), and the last resort against a hang, below. It may
// use transport/.

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <string_view>

namespace shardwright {

/// Ends the process if its rank is stuck inside a phase, as in a write to a dead file server. Ranks
/// watch each other, but that fails when all are stuck, or there is only one.
class StallWatch {
  struct Watcher;

 public:
  class Phase {
   public:
    /// The process ends if `limit` passes without a beat.
    Phase(StallWatch& watch, std::string_view name, std::chrono::milliseconds limit);
    Phase(const Phase&) = delete;
    Phase& operator=(const Phase&) = delete;
    ~Phase();

   private:
    StallWatch& watch_;
    Watcher& watcher_;
  };

  /// `who` is blamed in the message, such as "rank 3".
  explicit StallWatch(std::string who);
  ~StallWatch();
  void beat() { has_beaten_.store(true, std::memory_order_relaxed); }

 private:
  void forget_inherited();
  Watcher& watcher();

  std::string who_;
  std::atomic<bool> has_beaten_ = false;
  std::unique_ptr<Watcher> watcher_;
};

}  // namespace shardwright
