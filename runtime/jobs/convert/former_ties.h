#pragma once

#include "runtime/engine/job.h"
#include "shard/catalog.h"

namespace shardwright {

/// Collective. Ties again those of the catalog's former ties whose copies are still equal.
void renew_ties(Job& job, Catalog& catalog);

}  // namespace shardwright
