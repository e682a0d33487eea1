#include "runtime/jobs/write/stretches.h"

#include <algorithm>

#include "shard/crc.h"

namespace shardwright {

std::vector<ByteRange> ranges_without(ByteRange whole, std::span<const ByteRange> kept) {
  std::vector<ByteRange> rest;
  for (auto next = std::ranges::upper_bound(kept, whole.begin, {}, &ByteRange::end);
       next != kept.end() && next->begin < whole.end; ++next) {
    if (whole.begin < next->begin) rest.push_back({whole.begin, next->begin});
    whole.begin = next->end;
  }
  if (whole.begin < whole.end) rest.push_back(whole);
  return rest;
}

std::int64_t offset_past(std::span<const ByteRange> kept, std::int64_t count) {
  for (const ByteRange& range : kept) {
    if (range.begin >= count) break;
    count += range.end - range.begin;
  }
  return count;
}

std::int64_t bytes_in(std::span<const ByteRange> ranges) {
  std::int64_t bytes = 0;
  for (const ByteRange& range : ranges) bytes += range.end - range.begin;
  return bytes;
}

void Stretches::add(SummedRange range, std::int64_t longest) {
  const auto join = [&](SummedRange first, SummedRange second) {
    if (first.end != second.begin || second.end - first.begin > longest) return false;
    range = {first.begin, second.end, crc32_join(first.crc, second.crc, second.end - second.begin)};
    return true;
  };
  auto after = by_end_.upper_bound(range.begin);
  while (after != by_end_.end() && after->second.begin < range.end) after = by_end_.erase(after);
  if (after != by_end_.begin() && join(std::prev(after)->second, range))
    by_end_.erase(std::prev(after));
  if (after != by_end_.end() && join(range, after->second)) by_end_.erase(after);
  by_end_.emplace(range.end, range);
}

std::vector<SummedRange> Stretches::in_order() const {
  std::vector<SummedRange> ranges;
  for (const auto& [end, range] : by_end_) ranges.push_back(range);
  return ranges;
}

}  // namespace shardwright
