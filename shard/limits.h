#pragma once

#include <cstdint>

// Bounds on what a checkpoint may claim. They lie far above what real files need, and keep a
// damaged file from exhausting the stack or the memory.
namespace shardwright::limits {

/// Levels of a state tree.
inline constexpr int kNesting = 200;
inline constexpr std::size_t kDimensions = 64;
inline constexpr std::int64_t kRanks = 1 << 20;
/// The work that find_coverage_fault() may spend on shards that form no grid. It is enough for
/// 4,096 shards that share no edge.
inline constexpr std::int64_t kStaggeredSteps = 1 << 26;

}  // namespace shardwright::limits
