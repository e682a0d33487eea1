#pragma once

#include "runtime/group/communicator.h"
#include "runtime/state/target/matching.h"

namespace shardwright {

/// Collective. Decides which leftovers no rank wants, and throws one MismatchError for all ranks'
/// faults if there are any. Otherwise fills in the report's `unused`, `unexpected` and `warnings`.
void agree_on_matching(Communicator& group, Matching& matching, const MatchContext& context,
                       const std::string& path, bool warns_of_unused = false);

}  // namespace shardwright
