#pragma once

#include "runtime/names/pairing/pairing.h"
#include "runtime/state/target/replacer.h"

namespace shardwright {

/// Adds to `results` what it takes to load the "state" and "param_groups" of one optimizer. State
/// that the optimizer does not have yet is allocated, sharded and placed as its parameter is.
void match_optimizer(const TargetOptimizer& optimizer, const ModelEvidence& models,
                     const MatchContext& context, MatchResults& results);

}  // namespace shardwright
