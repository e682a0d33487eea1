#pragma once

namespace shardwright {

/// While any of these lives, a SIGINT or SIGTERM that would have ended the process at once is only
/// noted, and ends it when the last of them goes. A second signal ends it without delay. A signal
/// that the program handles or ignores is left alone. For any thread.
class DeferredSignals {
 public:
  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();

  /// Whether a signal is waiting to end the process.
  static bool has_arrived();
};

}  // namespace shardwright
