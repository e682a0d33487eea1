#pragma once

#include <shardwright/checkpointer.h>

#include "formats/store/stores.h"
#include "runtime/state/target/matching.h"

// Going on from the steps that another training tool has left in a run's folder. They are only ever
// read.
namespace shardwright {

/// Collective. Loads the newest finished one of them, or the step that `which` names. Does nothing,
/// and returns no path, unless that step is of a tool that is known. `names` are those in `folder`.
Resumption resume_other_tools_step(Stores stores, const std::string& folder,
                                   const std::vector<std::string>& names, const Target& target,
                                   const ResumeOptions& which, const LoadOptions& options);

/// A warning if `names` have such a step beyond the run's own step `number`, or else empty.
/// `is_other_tools` says that another tool wrote that step too, under a name like ours.
std::string describe_later_step_of_other_tool(const std::vector<std::string>& names,
                                              std::int64_t number, bool is_other_tools);

}  // namespace shardwright
