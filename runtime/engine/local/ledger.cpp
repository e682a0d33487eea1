#include "runtime/engine/local/ledger.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "shard/borrowed_checksum.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {

// Segments may repeat and overlap, so they form a graph over offsets. Every path through it from
// the range's start to its end must give the expected sum.
void Ledger::settle_range(const std::string& path, Range& range) {
  auto& [checksum, name, segments] = range;
  std::ranges::sort(segments, {}, &Segment::begin);
  std::set<std::int64_t> leads_to_end{checksum.end};
  for (auto segment = segments.rbegin(); segment != segments.rend(); ++segment) {
    if (leads_to_end.contains(segment->end)) leads_to_end.insert(segment->begin);
  }
  std::map<std::int64_t, std::uint32_t> sum_up_to{{checksum.begin, 0},
                                                  {checksum.end, checksum.expected}};
  std::vector<Segment> left;
  for (const Segment& segment : segments) {
    const auto before = sum_up_to.find(segment.begin);
    if (before == sum_up_to.end() || !leads_to_end.contains(segment.end)) {
      left.push_back(segment);
      continue;
    }
    const std::uint32_t sum = crc32_join(before->second, segment.crc, segment.end - segment.begin);
    const std::uint32_t known = sum_up_to.emplace(segment.end, sum).first->second;
    if (known != sum)
      report(path, name, {checksum.begin, segment.end, sum}, known, is_borrowed(checksum));
  }
  segments = std::move(left);
}

void Ledger::report(const std::string& path, std::string_view name, const Segment& found,
                    std::uint32_t expected, bool is_of_copy) {
  std::string fault = fmt::format(
      "{}: corrupt: the checksum of bytes {} to {}, read for tensor {}, is {:08x} but should be "
      "{:08x}",
      printable(path), found.begin, found.end, quote(name), found.crc, expected);
  if (is_of_copy) {
    fault = fmt::format(
        "{}: its folder is ambiguous: tensor {} has other values in the second copy of the weights "
        "there, such as pytorch_model.bin. One is damaged, or left over from an older save; remove "
        "it, or give the path of the one you mean",
        printable(path), quote(name));
  }
  if (!lists_faults_) throw FormatError(fault);
  const std::lock_guard lock(mutex_);
  faults_.try_emplace({path, std::string(name)}, std::move(fault));
}

std::set<std::string> Ledger::faults() const {
  std::set<std::string> faults;
  for (const auto& item : faults_) faults.insert(item.second);
  return faults;
}

void Ledger::merge(Ranges& into, Ranges&& more) {
  into.merge(more);
  // Left behind are the ranges of which both have a part.
  for (const auto& [place, range] : more)
    std::ranges::copy(range.segments, std::back_inserter(into[place].segments));
}

void Ledger::add(const std::string& path, const std::shared_ptr<const SourceFile>& source,
                 std::string_view name, const Checksum& checksum, const Segment& segment) {
  if (segment.begin == checksum.begin && segment.end == checksum.end) {
    if (segment.crc != checksum.expected)
      report(path, name, segment, checksum.expected, is_borrowed(checksum));
    return;
  }
  const std::lock_guard lock(mutex_);
  Range& range = ranges_[{path, checksum.begin}];
  if (range.segments.empty()) {
    range = {checksum, std::string(name), {}};
    sources_.try_emplace(path, source);
  }
  range.segments.push_back(segment);
}

void Ledger::settle() {
  for (auto item = ranges_.begin(); item != ranges_.end();) {
    Range& range = item->second;
    settle_range(item->first.first, range);
    item = range.segments.empty() ? ranges_.erase(item) : std::next(item);
  }
}

Ledger::Ranges Ledger::unsettled(int rank) const {
  Ranges ranges = ranges_;
  for (auto& [place, range] : ranges) {
    for (Segment& segment : range.segments) segment.rank = rank;
  }
  return ranges;
}

}  // namespace shardwright
