#pragma once

#include <cstdint>

#include "runtime/engine/job.h"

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
    this_leg_ = Stopwatch();
  }
  void count(std::int64_t bytes) { bytes_ += bytes; }
  bool is_over() const { return step_ > 0 ? bytes_ >= step_ : this_leg_.seconds() >= seconds_; }
  /// The seconds for the next leg, once the ranks have met.
  double choose_next() const;

  static constexpr double kFirstSeconds = 1;

 private:
  std::int64_t step_;
  std::int64_t bytes_ = 0;
  double seconds_ = kFirstSeconds;
  Stopwatch all_legs_;
  Stopwatch this_leg_;
};

}  // namespace shardwright
