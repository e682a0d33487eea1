#pragma once

#include <chrono>

namespace shardwright {

/// How one thread gives up its core, and what it has learnt from doing so. Tests simulate it.
class Core {
 public:
  using Clock = std::chrono::steady_clock;

  static Core& of_this_thread();

  virtual Clock::time_point now() const = 0;
  virtual void sleep(Clock::duration duration) = 0;
  /// Lets other threads run, and comes back as soon as it can.
  void give_way();

 protected:
  // Trivial, since ranks still wait in exit handlers, which run after thread_local destructors.
  ~Core() = default;

 private:
  virtual void yield() = 0;

  Clock::time_point crowded_until_;
  Clock::duration crowded_for_{};
};

/// Pauses between polls: as briefly as it can at first, then for longer, so that a waiting rank
/// leaves its core to the ranks that it waits for.
class Backoff {
 public:
  /// For `eager` it only gives way.
  explicit Backoff(std::chrono::microseconds eager = std::chrono::microseconds(500),
                   Core& core = Core::of_this_thread())
      : core_(core), eager_(eager) {}
  void pause();

 private:
  Core& core_;
  std::chrono::microseconds eager_;
  Core::Clock::time_point start_ = core_.now();
};

}  // namespace shardwright
