#pragma once

#include <map>
#include <mutex>

#include "formats/store/store.h"

namespace shardwright {

/// A stretch of a file's table of block checksums.
struct BlockSums {
  /// Where it starts in the file.
  std::int64_t offset = 0;
  std::vector<std::uint32_t> sums;

  std::int64_t end() const { return offset + std::ssize(sums) * std::int64_t{sizeof sums[0]}; }
};

/// The stretch of each table that was read last, for all of an engine's threads. Thread-safe.
class BlockSumCache {
 public:
  using Table = std::pair<std::string, std::int64_t>;

  /// Null unless it has bytes `begin` to `end` of the file.
  std::shared_ptr<const BlockSums> find(const Table& table, std::int64_t begin, std::int64_t end) {
    const std::lock_guard lock(mutex_);
    const auto known = kept_.find(table);
    const bool has_them =
        known != kept_.end() && known->second->offset <= begin && end <= known->second->end();
    return has_them ? known->second : nullptr;
  }

  void keep(const Table& table, std::shared_ptr<const BlockSums> stretch) {
    const std::lock_guard lock(mutex_);
    if (kept_.size() >= kMostTables) kept_.clear();
    kept_[table] = std::move(stretch);
  }

 private:
  static constexpr std::size_t kMostTables = 64;

  std::mutex mutex_;
  std::map<Table, std::shared_ptr<const BlockSums>> kept_;
};

}  // namespace shardwright
