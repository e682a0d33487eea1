#pragma once

#include <atomic>
#include <cstdint>

namespace shardwright::profile {

/// Chooses which of an interpreter's small objects are recorded. There are too many for a walk of
/// the stack at each, so one is taken for every kBytesPerSample bytes, and stands for that many.
class ObjectSampler {
 public:
  static constexpr std::int64_t kBytesPerSample = 4096;
  /// CPython passes larger objects on to malloc, and rounds the others up to kAlignment.
  static constexpr std::size_t kLargestObject = 512;
  static constexpr std::size_t kAlignment = 16;

  /// The interpreter's lock keeps callers apart. Without it, samples would only be less even.
  bool takes(std::size_t size) {
    const auto taken = static_cast<std::int64_t>((size + kAlignment - 1) / kAlignment * kAlignment);
    const std::int64_t left = bytes_left_.load(std::memory_order_relaxed) - taken;
    bytes_left_.store(left < 0 ? left + next_gap() : left, std::memory_order_relaxed);
    return left < 0;
  }

 private:
  // Equal gaps could fall on the same line of a loop each time.
  std::int64_t next_gap() {
    std::uint64_t bits = ++samples_ * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 32)) * 0x9e3779b97f4a7c15;
    return kBytesPerSample / 2 + static_cast<std::int64_t>(bits >> 32) % kBytesPerSample;
  }

  std::atomic<std::int64_t> bytes_left_ = kBytesPerSample;
  std::atomic<std::uint64_t> samples_ = 0;
};

}  // namespace shardwright::profile
