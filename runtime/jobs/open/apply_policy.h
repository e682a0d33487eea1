#pragma once

#include <shardwright/policy.h>

#include "runtime/engine/job.h"
#include "runtime/state/target/matching.h"
#include "shard/catalog.h"

namespace shardwright {

/// Collective. Applies the policy, which may differ from rank to rank, and then reads and compares
/// what the format or the rules took to be equal.
void apply_and_check(const Policy& policy, Catalog& catalog, Job& job);

/// Collective. The same for a load, which also applies the policy that its target implies. Returns
/// the two as one, by which names are then to be matched.
Policy apply_for_target(const Policy& policy, const Target& target, Catalog& catalog, Job& job);

}  // namespace shardwright
