#pragma once

#include <shardwright/report.h>

#include "shard/catalog.h"

namespace shardwright {

/// Throws a MismatchError if a policy has cast a scaled weight of the catalog without its scales.
void require_scales_follow(const Catalog& catalog);

/// Lists in `report` the tensors of `root` that are written in another dtype than they are stored
/// in, and warns of those that are rounded.
void report_casts(const Value& root, SaveReport& report);

}  // namespace shardwright
