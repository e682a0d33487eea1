#pragma once

#include <string>
#include <vector>

#include <shardwright/value.h>

namespace shardwright {

/// A sentence for each hyperparameter that changes when `now` replaces `old`, which is at `name`.
std::vector<std::string> describe_changed_hyperparameters(const std::string& name, const Value& old,
                                                          const Value& now);

}  // namespace shardwright
