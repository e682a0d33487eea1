#pragma once

#include <algorithm>
#include <chrono>

namespace shardwright {

/// A clock for the deadlines of a loop that polls. A long gap between two readings means that the
/// process was not running, as when a scheduler suspends the job, and counts as a short one.
class AwakeClock {
 public:
  using Clock = std::chrono::steady_clock;

  Clock::time_point now() {
    const Clock::time_point real = Clock::now();
    awake_ += std::min<Clock::duration>(real - last_reading_, kLongestGap);
    last_reading_ = real;
    return awake_;
  }

 private:
  static constexpr std::chrono::milliseconds kLongestGap{100};

  Clock::time_point last_reading_ = Clock::now();
  Clock::time_point awake_;
};

}  // namespace shardwright
