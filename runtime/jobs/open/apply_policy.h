#pragma once

#include <shardwright/policy.h>

#include "runtime/engine/job.h"
#include "shard/catalog.h"

namespace shardwright {

/// Collective. Applies the policy, which may differ from rank to rank, and then reads and compares
/// what the format or the rules took to be equal.
void apply_and_check(const Policy& policy, Catalog& catalog, Job& job);

}  // namespace shardwright
