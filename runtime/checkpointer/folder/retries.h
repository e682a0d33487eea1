#pragma once

#include <array>
#include <chrono>
#include <thread>

#include <shardwright/error.h>

namespace shardwright {

/// An error of the operating system may pass, as ESTALE or EMFILE does. All ranks get the same
/// errors, and so retry together.
class Retries {
 public:
  /// Waits before another try, unless there have been enough.
  bool pause() {
    if (used_ == kPausesInMs.size()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(kPausesInMs[used_++]));
    return true;
  }

 private:
  static constexpr std::array kPausesInMs{100, 500, 2000};
  std::size_t used_ = 0;
};

template <class Attempt>
auto with_retries(const Attempt& attempt) {
  for (Retries retries;;) {
    try {
      return attempt();
    } catch (const IoError&) {
      if (!retries.pause()) throw;
    }
  }
}

}  // namespace shardwright
