#pragma once

#include "runtime/state/target/schedules.h"

namespace shardwright {

/// A sentence for each hyperparameter that changes when `now` replaces `old`, which is at `name`.
/// What a learning-rate schedule changes as training goes on is not among them.
std::vector<std::string> describe_changed_hyperparameters(const std::string& name, const Value& old,
                                                          const Value& now,
                                                          const Schedules& schedules,
                                                          const PolicyRules& policy);

}  // namespace shardwright
