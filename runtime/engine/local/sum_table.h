#pragma once

#include "shard/piece.h"

namespace shardwright {

inline constexpr std::int64_t kSumSize = sizeof(std::uint32_t);

/// Where the file has the sum of the block that holds the byte at `offset`.
inline std::int64_t place_of_sum(const Checksum& checksum, std::int64_t offset) {
  return checksum.table_offset + (offset - checksum.begin) / checksum.block_size * kSumSize;
}

}  // namespace shardwright
