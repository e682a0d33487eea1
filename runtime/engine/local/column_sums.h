#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "shard/plan.h"

namespace shardwright {

/// Bytes `begin` to `end` of a file, taken as rows of `pitch` bytes.
struct SummedRows {
  std::string path;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t pitch = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads a defaulted comparison.
  friend auto operator<=>(const SummedRows&, const SummedRows&) = default;
};

/// `width` bytes of each of those rows, from byte `first` on, and their ColumnCrc::term().
struct SummedColumns {
  std::int64_t first = 0;
  std::int64_t width = 0;
  std::uint32_t term = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): as above.
  friend auto operator<=>(const SummedColumns&, const SummedColumns&) = default;
};

/// A rank that takes some columns of a tensor would have to read all the others too, only to verify
/// the tensor's one checksum. Instead it sums just the bytes that it copies, and notes that here.
/// The ranks then put their sums together: see engine/join_column_sums.h.
class ColumnSums {
 public:
  struct Item {
    SummedRows rows;
    SummedColumns columns;
    std::shared_ptr<const SourceFile> file;
    Checksum checksum;
    std::string_view name;
  };

  /// The columns that a part takes of its bytes, if it is worth summing only those.
  static std::optional<SummedColumns> columns_of(const ReadPart& part);

  /// Thread-safe.
  void add(Item item);
  /// All that was added, with rows that follow one another as one item.
  std::vector<Item> take();

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
};

}  // namespace shardwright
