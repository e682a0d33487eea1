#pragma once

#include <chrono>
#include <cstdint>

namespace shardwright {

/// A long write goes in legs, after each of which the ranks meet and note their progress. This
/// says when a leg is over, and how long the next should be.
class Legs {
 public:
  /// With a `step`, a leg is so many bytes of each rank. With 0, it goes by the clock.
  explicit Legs(std::int64_t step = 0) : step_(step) {}

  void start(double seconds) {
    seconds_ = seconds;
    bytes_ = 0;
    start_ = Clock::now();
  }
  void count(std::int64_t bytes) { bytes_ += bytes; }
  bool is_over() const { return step_ > 0 ? bytes_ >= step_ : since(start_) >= seconds_; }
  /// The seconds for the next leg, once the ranks have met.
  double choose_next() const;

  static constexpr double kFirstSeconds = 1;

 private:
  using Clock = std::chrono::steady_clock;
  static double since(Clock::time_point time) {
    return std::chrono::duration<double>(Clock::now() - time).count();
  }

  std::int64_t step_;
  std::int64_t bytes_ = 0;
  double seconds_ = kFirstSeconds;
  Clock::time_point first_start_ = Clock::now();
  Clock::time_point start_ = first_start_;
};

}  // namespace shardwright
