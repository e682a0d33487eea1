#pragma once

#include <map>
#include <mutex>
#include <string>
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
/// is verified whenever the job as a whole reads all of it, with no byte read for the purpose.
class Ledger {
 public:
  /// Thread-safe. A segment that is the whole range is checked at once.
  void add(const std::string& path, std::string_view name, const Checksum& checksum,
           const Segment& segment);
  /// Checks and forgets every segment that, with others, spans its range. Throws FormatError if a
  /// sum is wrong.
  void settle();
  /// The bytes of the segments that are left, for each of `ranks` ranks.
  std::vector<std::int64_t> unsettled_bytes(int ranks) const;

  /// From now on wrong sums are listed, the first for each tensor of a file, and not thrown.
  void list_faults() { lists_faults_ = true; }
  std::vector<std::string> faults() const;
  /// Thread-safe. Throws FormatError, or lists the fault. With `is_of_copy` the
  /// expected sum was borrowed from another file.
  void report(const std::string& path, std::string_view name, const Segment& found,
              std::uint32_t expected, bool is_of_copy = false);

  std::string encode() const;
  /// Adds what encode() gave on `rank`.
  void merge(std::string_view encoded, int rank);

 private:
  struct Range {
    Checksum checksum;
    std::string name;
    std::vector<Segment> segments;
  };

  void settle_range(const std::string& path, Range& range);

  std::mutex mutex_;
  std::map<std::pair<std::string, std::int64_t>, Range> ranges_;
  bool lists_faults_ = false;
  std::map<std::pair<std::string, std::string>, std::string> faults_;
};

}  // namespace shardwright
