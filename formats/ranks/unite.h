#pragma once

#include <span>

#include <shardwright/value.h>

#include "formats/io/file_system.h"

namespace shardwright {

/// One tree from those that ranks 0, 1, ... saved. It has every name that any of them has, with
/// RankParts joined and replicas taken once. What else differs is kept for each rank, as PerRank
/// values are. Errors start with `origin`.
Value unite_ranks(FileSystem& files, std::span<const Value> roots, const std::string& origin);

}  // namespace shardwright
