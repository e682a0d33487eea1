#include "runtime/engine/join_column_sums.h"

#include <map>
#include <set>

#include "shard/crc.h"

namespace shardwright {
namespace {

using ColumnsByRows = std::map<SummedRows, std::set<SummedColumns>>;

// The CRC-32 of those rows that their columns cover exactly once. Two ranks that found different
// bytes in the same columns overlap, and so each gets to check its own.
std::map<SummedRows, std::uint32_t> sums_of_whole_rows(const ColumnsByRows& all) {
  std::map<SummedRows, std::uint32_t> sums;
  for (const auto& [rows, shares] : all) {
    std::uint32_t sum = crc32_of_zeros(rows.end - rows.begin);
    std::int64_t covered = 0;
    bool is_tiled = true;
    for (const SummedColumns& columns : shares) {
      is_tiled = is_tiled && columns.first == covered;
      covered += columns.width;
      sum ^= columns.term;
    }
    if (is_tiled && covered == rows.pitch) sums.emplace(rows, sum);
  }
  return sums;
}

}  // namespace

void join_column_sums(Job& job) {
  constexpr std::string_view kPhase = "verifying checksums";
  Engine& engine = job.engine();
  const std::vector<ColumnSums::Item> own = engine.take_column_sums();
  const auto list_own = [&] {
    ColumnsByRows listed;
    for (const ColumnSums::Item& item : own) listed[item.rows].insert(item.columns);
    return listed;
  };
  const auto merge = [](ColumnsByRows& all, ColumnsByRows&& later) {
    for (auto& [rows, shares] : later) all[rows].merge(shares);
  };
  const auto [has_any, sums] = job.group().reduce(kPhase, list_own, merge, [](ColumnsByRows&& all) {
    return std::pair(!all.empty(), sums_of_whole_rows(all));
  });
  if (!has_any) return;
  job.group().together(kPhase, [&, &sums = sums] {
    for (const ColumnSums::Item& item : own) {
      const auto found = sums.find(item.rows);
      const std::uint32_t sum = found != sums.end() ? found->second : engine.sum_whole_rows(item);
      engine.ledger().add(item.rows.path, item.file, item.name, item.checksum,
                          {item.rows.begin, item.rows.end, sum});
    }
  });
}

}  // namespace shardwright
