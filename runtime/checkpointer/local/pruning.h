#pragma once

#include <set>

#include "runtime/checkpointer/local/survey.h"

// Rank 0 chooses what goes, from what all hosts have, and each host removes its part. Both calls
// are collective. Both throw IoError for a survey with faults, since a host that could not look may
// have the only commit mark of a step.
namespace shardwright {

/// Removes what can never be resumed.
void remove_local_leftovers(Communicator& group, Store& files, const LocalSurvey& survey);

/// Removes that too, and of the steps up to `newest` all but the last `keep` whole ones. `pinned`
/// gives, on rank 0, the paths of those that must stay all the same.
void prune_local_steps(Communicator& group, Store& files, const LocalSurvey& survey,
                       std::int64_t newest, int keep,
                       const std::function<std::set<std::string>()>& pinned);

}  // namespace shardwright
