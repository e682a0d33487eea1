#pragma once

#include <cstdint>

namespace shardwright::limits {

// Bounds on what a checkpoint may claim, far above real files.
inline constexpr int kNesting = 200;
inline constexpr std::size_t kDimensions = 64;
inline constexpr std::int64_t kRanks = 1 << 20;
/// Enough to check the coverage of 4,096 shards that share no edge.
inline constexpr std::int64_t kStaggeredSteps = 1 << 26;

}  // namespace shardwright::limits
