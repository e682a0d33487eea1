#include "runtime/jobs/write/carried_sums.h"

#include <set>

#include "runtime/engine/local/missing_sums.h"
#include "shard/plan.h"

namespace shardwright {
namespace {

// Joins each loose end to the nearest segment beyond it, so that all lie on a path through the
// range. Unlike missing_sums(), this reads next to nothing where two runs of segments overlap.
std::vector<Segment> join_loose_ends(const Checksum& checksum, const std::vector<Segment>& known) {
  std::set<std::int64_t> begins{checksum.end};
  std::set<std::int64_t> ends{checksum.begin};
  for (const Segment& segment : known) {
    begins.insert(segment.begin);
    ends.insert(segment.end);
  }
  std::map<std::pair<std::int64_t, std::int64_t>, int> readers;
  for (const auto& [begin, end, crc, rank] : known) {
    readers[{*std::prev(ends.upper_bound(begin)), begin}] = rank;
    readers[{end, *begins.lower_bound(end)}] = rank;
  }
  std::vector<Segment> bridges;
  for (const auto& [gap, rank] : readers) {
    if (gap.first < gap.second) bridges.push_back({gap.first, gap.second, 0, rank});
  }
  return bridges;
}

// A later leg or write may read bytes again, with other bounds than before. The old sums may then
// settle a range and leave the new ones over, so the sums that are missing are chosen with all in
// view.
Ledger::Ranges bridges_in(const Ledger::Ranges& all, bool has_resumed) {
  Ledger ledger(all);
  ledger.settle();
  Ledger::Ranges missing;
  for (const auto& [place, left_over] : ledger.take()) {
    const auto& [checksum, name, segments] = all.at(place);
    // No sum is left of a range that the earlier write verified in a single read.
    const bool is_small = checksum.end - checksum.begin <= PlanLimits().read_size;
    if ((is_small && has_resumed) || !missing_sums(checksum, segments).empty())
      missing[place] = {checksum, name, join_loose_ends(checksum, segments)};
  }
  return missing;
}

}  // namespace

void CarriedSums::restore(const NotedProgress& noted, const FileVersions& sources) {
  std::map<std::string, SourceFile> by_digest;
  for (const auto& [path, version] : sources) by_digest[digest_of(path)] = {path, version};
  // They pass through the ledger, so that it knows their files if more must be read of those.
  Ledger& ledger = job_.engine().ledger();
  for (const auto& [file, encoding, range] : noted.sums) {
    // A file may have been read only to compare tied tensors.
    if (!by_digest.contains(file)) continue;
    const auto source = std::make_shared<SourceFile>(by_digest.at(file));
    source->encoding = encoding;
    const std::string path = job_.engine().open(*source)->path();
    for (const Segment& segment : range.segments)
      ledger.add(path, source, range.name, range.checksum, segment);
  }
  held_ = ledger.take();
  earlier_unverified_ = noted.bytes_unverified;
}

void CarriedSums::note(ProgressNotes& notes) {
  ReadAccount read = job_.finish_reading(/*shares_all_sums=*/true);
  Ledger& ledger = job_.engine().ledger();
  ledger.take();  // The account has those too.
  for (const auto& [place, range] : read.sums) {
    const SourceFile& source = ledger.source_of(place.first);
    notes.sums({digest_of(source.path), source.encoding, range});
  }
  Ledger::merge(held_, std::move(read.sums));
  notes.unverified(read.total.bytes_unverified - noted_unverified_);
  noted_unverified_ = read.total.bytes_unverified;
}

void CarriedSums::bridge(bool has_resumed) {
  Ledger::Ranges found = job_.sum_missing(job_.group().reduce(
      "writing", [&] { return held_; }, Ledger::merge,
      [&](const Ledger::Ranges& all) { return bridges_in(all, has_resumed); }));
  for (const auto& [place, range] : found) {
    for (const Segment& segment : range.segments) bytes_bridged_ += segment.end - segment.begin;
  }
  Ledger::merge(held_, std::move(found));
}

void CarriedSums::add_to(ReadAccount& account) {
  Ledger::merge(account.sums, std::move(held_));
  account.total.bytes_read += bytes_bridged_;
  account.total.bytes_unverified += earlier_unverified_;
}

}  // namespace shardwright
