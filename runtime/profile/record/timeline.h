#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace shardwright::profile {

/// The highest levels since the sample before, in bytes above those at the start of the scope.
struct Sample {
  double seconds = 0;
  std::int64_t touched = 0;
  std::int64_t allocated = 0;
  std::int64_t device = 0;
  std::int64_t resident = 0;
  std::int64_t file_mapped = 0;
  std::int64_t children = 0;

  /// Makes this sample cover the time of `later` too.
  void extend(const Sample& later);
};

/// Each level of a sample, with its name in a report.
inline constexpr std::array kSampleLevels{
    std::pair{"touched", &Sample::touched},         std::pair{"allocated", &Sample::allocated},
    std::pair{"device", &Sample::device},           std::pair{"resident", &Sample::resident},
    std::pair{"file_mapped", &Sample::file_mapped}, std::pair{"children", &Sample::children}};

inline void Sample::extend(const Sample& later) {
  seconds = later.seconds;
  for (const auto& [name, level] : kSampleLevels)
    this->*level = std::max(this->*level, later.*level);
}

/// Memory over time, in bounded space: whenever it is full, it halves its resolution. No high is
/// lost by that.
class Timeline {
 public:
  void add(const Sample& sample) {
    if (taken_++ % taken_for_each_ != 0) return samples_.back().extend(sample);
    if (samples_.size() == kMostSamples) {
      for (std::size_t i = 0; i < kMostSamples / 2; ++i) {
        samples_[i] = samples_[2 * i];
        samples_[i].extend(samples_[2 * i + 1]);
      }
      samples_.resize(kMostSamples / 2);
      taken_for_each_ *= 2;
    }
    samples_.push_back(sample);
  }

  /// Never empty: it starts with a sample of zeros.
  const std::vector<Sample>& samples() const { return samples_; }

 private:
  static constexpr std::size_t kMostSamples = 1024;
  std::vector<Sample> samples_ = std::vector<Sample>(1);
  std::int64_t taken_ = 0;
  std::int64_t taken_for_each_ = 1;
};

}  // namespace shardwright::profile
