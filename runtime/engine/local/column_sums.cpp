#include "runtime/engine/local/column_sums.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "shard/crc.h"

namespace shardwright {
namespace {

// Narrower columns would spend more on each row than they save. This also bounds how many ranks
// have a term in one sum.
constexpr std::int64_t kLeastSummedWidth = 512;
constexpr std::int64_t kLeastSummedRows = 16;

}  // namespace

std::optional<SummedColumns> ColumnSums::columns_of(const ReadPart& part) {
  const Piece& piece = part.piece;
  if (piece.source.checksum.kind != Checksum::Kind::whole || piece.axes.size() != 2)
    return std::nullopt;
  const Axis& rows = piece.axes[0];
  const Axis& row = piece.axes[1];
  const SummedColumns columns{piece.offset - part.begin, row.extent * row.source_stride};
  const bool is_worth_it = row.source_stride == size_of(piece.conversion.stored()) &&
                           columns.width >= kLeastSummedWidth && rows.extent >= kLeastSummedRows &&
                           columns.width < rows.source_stride &&
                           columns.first + columns.width <= rows.source_stride &&
                           part.end - part.begin == rows.extent * rows.source_stride;
  return is_worth_it ? std::optional(columns) : std::nullopt;
}

void ColumnSums::add(Item item) {
  const std::lock_guard lock(mutex_);
  items_.push_back(std::move(item));
}

std::vector<ColumnSums::Item> ColumnSums::take() {
  const auto kind_of = [](const Item& item) {
    return std::tie(item.rows.path, item.checksum.begin, item.rows.pitch, item.columns.first,
                    item.columns.width);
  };
  std::ranges::sort(items_, {}, [&](const Item& item) {
    return std::tuple_cat(kind_of(item), std::tie(item.rows.begin));
  });
  std::vector<Item> joined;
  for (Item& item : std::exchange(items_, {})) {
    if (joined.empty() || kind_of(joined.back()) != kind_of(item) ||
        joined.back().rows.end != item.rows.begin) {
      joined.push_back(std::move(item));
      continue;
    }
    Item& before = joined.back();
    before.columns.term =
        crc32_join(before.columns.term, item.columns.term, item.rows.end - item.rows.begin);
    before.rows.end = item.rows.end;
  }
  return joined;
}

}  // namespace shardwright
