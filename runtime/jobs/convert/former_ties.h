#pragma once

#include "runtime/engine/exchange/fetcher.h"
#include "shard/catalog.h"

namespace shardwright {

/// Collective. Ties again those of the catalog's former ties whose copies are still equal.
void renew_ties(Fetcher& fetcher, Catalog& catalog);

}  // namespace shardwright
