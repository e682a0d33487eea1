#pragma once

#include "runtime/state/target/pair_parameters.h"
#include "runtime/state/target/replacer.h"

namespace shardwright {

/// What matching an optimizer reads, and what it adds to.
struct OptimizerMatching {
  ModelEvidence models;
  Replacer& replacer;
  Schedules& schedules;
  Matching& matching;
};

/// Matches the "state" and "param_groups" of an optimizer that lists the parameters `wanted`. State
/// that it does not have yet is made, laid out as its parameter.
void match_optimizer(const std::string& name, Dict& optimizer, const Parameters& wanted,
                     const OptimizerInFile& in_file, const OptimizerMatching& how);

}  // namespace shardwright
