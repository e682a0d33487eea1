#include "runtime/engine/local/missing_sums.h"

#include <algorithm>
#include <set>

namespace shardwright {
namespace {

// Of a range, at most an eighth is read only for its checksum. A single rank may have to do that
// while all others wait, so there is a bound in bytes too.
constexpr std::int64_t kUnreadShare = 8;
constexpr std::int64_t kMostUnread = std::int64_t{64} << 20;

std::int64_t unread_bytes(const Checksum& checksum, const std::vector<Segment>& sorted) {
  std::int64_t unread = 0;
  std::int64_t reached = checksum.begin;
  for (const Segment& segment : sorted) {
    unread += std::max<std::int64_t>(segment.begin - reached, 0);
    reached = std::max(reached, segment.end);
  }
  return unread + checksum.end - reached;
}

}  // namespace

// With a sum from each boundary to the next, every segment lies on a path through the range.
std::vector<Segment> missing_sums(const Checksum& checksum, std::vector<Segment> segments) {
  std::ranges::sort(segments, {}, &Segment::begin);
  const std::int64_t most = std::min((checksum.end - checksum.begin) / kUnreadShare, kMostUnread);
  if (unread_bytes(checksum, segments) > most) return {};

  std::set<std::int64_t> ends{checksum.end};
  std::set<std::pair<std::int64_t, std::int64_t>> known;
  for (const Segment& segment : segments) {
    ends.insert({segment.begin, segment.end});
    known.emplace(segment.begin, segment.end);
  }
  ends.erase(checksum.begin);
  std::vector<Segment> missing;
  auto nearest = segments.begin();
  std::int64_t begin = checksum.begin;
  for (const std::int64_t end : ends) {
    while (nearest + 1 != segments.end() && (nearest + 1)->begin <= begin) ++nearest;
    if (!known.contains({begin, end})) missing.push_back({begin, end, 0, nearest->rank});
    begin = end;
  }
  return missing;
}

}  // namespace shardwright
