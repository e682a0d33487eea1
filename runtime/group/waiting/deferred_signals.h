#pragma once

namespace shardwright {

/// While any of these lives, a SIGINT, SIGTERM or SIGHUP that would have ended the process at once
/// is only noted, and ends it when the last of them goes. A second Ctrl-C ends it without delay. A
/// signal that the program handles or ignores is left alone.
class DeferredSignals {
 public:
  /// What becomes of the work that is in hand when a signal arrives.
  enum class Work {
    stops,     ///< The collective calls of this thread fail. It must also destroy the guard.
    finishes,  ///< It goes on.
  };

  explicit DeferredSignals(Work work = Work::stops);
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();

  /// Whether a signal is waiting to end the process.
  static bool has_arrived();
  /// Whether it waits for the calling thread to stop.
  static bool stops_this_thread();
  /// For a thread whose work must finish, whatever guards that work makes.
  static void never_stop_this_thread();

 private:
  Work work_;
};

}  // namespace shardwright
