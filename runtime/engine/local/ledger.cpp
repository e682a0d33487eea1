#include "runtime/engine/local/ledger.h"

#include <algorithm>
#include <set>

#include "shard/binary.h"
#include "shard/borrowed_checksum.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

void sort_by_begin(std::vector<Segment>& segments) {
  std::sort(segments.begin(), segments.end(),
            [](const Segment& a, const Segment& b) { return a.begin < b.begin; });
}

}  // namespace

// Segments may repeat and overlap, so they form a graph over offsets. Every path through it from
// the range's start to its end must give the expected sum.
void Ledger::settle_range(const std::string& path, Range& range) {
  auto& [checksum, name, segments] = range;
  sort_by_begin(segments);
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

std::vector<std::string> Ledger::faults() const {
  std::vector<std::string> faults;
  faults.reserve(faults_.size());
  for (const auto& item : faults_) faults.push_back(item.second);
  return faults;
}

void Ledger::add(const std::string& path, std::string_view name, const Checksum& checksum,
                 const Segment& segment) {
  if (segment.begin == checksum.begin && segment.end == checksum.end) {
    if (segment.crc != checksum.expected)
      report(path, name, segment, checksum.expected, is_borrowed(checksum));
    return;
  }
  const std::lock_guard lock(mutex_);
  Range& range = ranges_[{path, checksum.begin}];
  if (range.segments.empty()) range = {checksum, std::string(name), {}};
  range.segments.push_back(segment);
}

void Ledger::settle() {
  for (auto item = ranges_.begin(); item != ranges_.end();) {
    Range& range = item->second;
    settle_range(item->first.first, range);
    item = range.segments.empty() ? ranges_.erase(item) : std::next(item);
  }
}

std::vector<std::int64_t> Ledger::unsettled_bytes(int ranks) const {
  std::vector<std::int64_t> bytes(ranks);
  for (const auto& item : ranges_) {
    for (const Segment& segment : item.second.segments) {
      bytes[segment.rank] += segment.end - segment.begin;
    }
  }
  return bytes;
}

std::string Ledger::encode() const {
  BinaryWriter out;
  for (const auto& [place, range] : ranges_) {
    out.text(place.first);
    out.text(range.name);
    out.integer(range.checksum.begin);
    out.integer(range.checksum.end);
    out.fixed(range.checksum.expected);
    out.number(range.checksum.salt);
    out.number(range.segments.size());
    for (const Segment& segment : range.segments) out.fixed(segment);
  }
  return out.take();
}

void Ledger::merge(std::string_view encoded, int rank) {
  for (BinaryReader in(encoded); !in.done();) {
    const std::string path(in.text());
    const std::string_view name = in.text();
    Checksum checksum{Checksum::Kind::whole};
    checksum.begin = in.integer();
    checksum.end = in.integer();
    checksum.expected = in.fixed<std::uint32_t>();
    checksum.salt = in.number();
    for (std::size_t left = in.count(); left > 0; --left) {
      auto segment = in.fixed<Segment>();
      segment.rank = rank;
      add(path, name, checksum, segment);
    }
  }
}

}  // namespace shardwright
