#pragma once

#include <set>
#include <span>

#include <shardwright/value.h>

#include "formats/common/format.h"

// Checkpoints that have a file for each rank. rank_files.h orders the files, a format reads each
// into a tree with RankParts for its shards, and unite_ranks() makes one tree of those. Where the
// files do not say how a tensor was split, unjoined.h leaves that to a policy.
namespace shardwright {

/// One tree from those that ranks 0, 1, ... saved. It has every name that any of them has, with
/// RankParts joined and replicas taken once. What else differs is kept for each rank, as PerRank
/// values are, and so is all of what is named in `apart`. Errors start with `origin`.
Value unite_ranks(const OpenContext& context, std::span<const Value> roots,
                  const std::string& origin, const std::set<std::string>& apart = {});

/// Whether a node is PerRank state with a value for each of exactly that many ranks.
bool is_of_every_rank(const Value& node, std::int64_t ranks);

}  // namespace shardwright
