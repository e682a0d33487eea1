#pragma once

#include <shardwright/policy.h>

#include "runtime/engine/job.h"
#include "runtime/names/adapter/adapter.h"
#include "runtime/state/target/matching.h"
#include "shard/catalog.h"

namespace shardwright {

/// What changes a catalog besides its policy.
struct Additions {
  std::optional<Adapter> adapter;
  /// What the catalog is going to be matched with, if anything. Weights are dequantised for it.
  const Target* target = nullptr;
  /// A folder whose config.json has the numbers that the checkpoint lacks, or empty.
  std::string assets;
};

/// Applies the policy and the additions, reading no payload.
void apply_unchecked(const Policy& policy, Catalog& catalog, const Additions& additions);

/// Collective. Applies the policy, which may differ from rank to rank, and then reads and compares
/// what the format or the rules took to be equal.
void apply_and_check(const Policy& policy, Catalog& catalog, Job& job,
                     const Additions& additions = {});

/// Collective. The same for a load, which also applies the policy that its target implies. Returns
/// the two as one, by which names are then to be matched.
Policy apply_for_target(const Policy& policy, Catalog& catalog, Job& job,
                        const Additions& additions);

}  // namespace shardwright
