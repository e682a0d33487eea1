#pragma once

#include "runtime/engine/job.h"

namespace shardwright {

/// Collective. Verifies what the ranks have read since Engine::sum_only_own_columns(). Where their
/// columns make up whole rows, their sums give that of the rows. Elsewhere each reads the columns
/// that it lacks. Either way its ledger ends up as if it had summed the rows itself.
void join_column_sums(Job& job);

}  // namespace shardwright
