#pragma once

#include "runtime/load/replacer.h"
#include "runtime/load/saved_index.h"
#include "runtime/optimizer/param_groups.h"

namespace shardwright {

/// A target's tensors outside its optimizers, by name.
using TargetTensors = std::vector<std::pair<std::string, const Value*>>;

/// Matches the "state" and "param_groups" of an optimizer that lists its parameters. State that it
/// does not have yet is made, laid out as its parameter among `tensors`. Does nothing, and returns
/// false, unless the checkpoint has an optimizer there that lists its own.
bool match_optimizer(const std::string& name, Dict& optimizer, const TargetTensors& tensors,
                     SavedIndex& saved, Replacer& replacer, const MatchContext& context,
                     Matching& matching);

}  // namespace shardwright
