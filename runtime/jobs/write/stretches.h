#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

// Which bytes of a file have been written, and which are still to be.
namespace shardwright {

struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  friend bool operator==(const ByteRange&, const ByteRange&) = default;
};

// The ranges that are `kept` are in order, and do not overlap.

/// The parts of `whole` that are not kept.
std::vector<ByteRange> ranges_without(ByteRange whole, std::span<const ByteRange> kept);
/// The offset before which `count` bytes are not kept.
std::int64_t offset_past(std::span<const ByteRange> kept, std::int64_t count);
std::int64_t bytes_in(std::span<const ByteRange> ranges);

/// Bytes of a file's payload, counted through its regions, with their CRC-32.
struct SummedRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::uint32_t crc = 0;
  friend bool operator==(const SummedRange&, const SummedRange&) = default;
};

/// Such ranges, of which none overlap.
class Stretches {
 public:
  /// Drops those that overlap the new one. It is joined with its neighbours, as long as that gives
  /// at most `longest` bytes.
  void add(SummedRange range, std::int64_t longest = 0);
  std::vector<SummedRange> in_order() const;

 private:
  std::map<std::int64_t, SummedRange> by_end_;
};

}  // namespace shardwright
