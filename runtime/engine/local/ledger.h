#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "shard/piece.h"

namespace shardwright {

/// The CRC-32 of some bytes under a Checksum::Kind::whole.
struct Segment {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::uint32_t crc = 0;
  int rank = 0;
};

/// Joins the sums of parts of checksummed ranges, as threads and ranks have read them. So a range
/// is verified whenever the job's slices tile it, with no byte read for the purpose.
class Ledger {
 public:
  /// The parts that have been read of one checksummed range.
  struct Range {
    Checksum checksum;
    std::string name;
    std::vector<Segment> segments;
  };
  /// By path and offset.
  using Ranges = std::map<std::pair<std::string, std::int64_t>, Range>;

  explicit Ledger(Ranges ranges = {}) : ranges_(std::move(ranges)) {}

  static void merge(Ranges& into, Ranges&& more);

  /// Thread-safe. A segment that is the whole range is checked at once. `path` is that of `source`
  /// once it is open.
  void add(const std::string& path, const std::shared_ptr<const SourceFile>& source,
           std::string_view name, const Checksum& checksum, const Segment& segment);
  /// For a path that add() has kept a segment of.
  const SourceFile& source_of(const std::string& path) const { return *sources_.at(path); }
  /// Checks and forgets every segment that, with others, spans its range. Throws FormatError if a
  /// sum is wrong.
  void settle();
  /// The segments that are left, marked as those of `rank`, to be joined with other ranks'.
  Ranges unsettled(int rank) const;
  /// Takes them out, with the marks that they have.
  Ranges take() { return std::exchange(ranges_, {}); }

  /// From now on wrong sums are listed, the first for each tensor of a file, and not thrown.
  void list_faults() { lists_faults_ = true; }
  std::set<std::string> faults() const;
  /// Thread-safe. Throws FormatError, or lists the fault. With `is_of_copy` the
  /// expected sum was borrowed from another file.
  void report(const std::string& path, std::string_view name, const Segment& found,
              std::uint32_t expected, bool is_of_copy = false);

 private:
  void settle_range(const std::string& path, Range& range);

  std::mutex mutex_;
  Ranges ranges_;
  std::map<std::string, std::shared_ptr<const SourceFile>> sources_;
  bool lists_faults_ = false;
  std::map<std::pair<std::string, std::string>, std::string> faults_;
};

}  // namespace shardwright
