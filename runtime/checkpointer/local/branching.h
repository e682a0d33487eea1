#pragma once

#include "runtime/checkpointer/folder/lineage.h"
#include "runtime/group/communicator.h"

// The two changes that a job with local steps makes to the run folder, apart from its drains.
namespace shardwright {

/// Collective. The run's record, which this first makes if the run has no name on the hosts yet.
Lineage name_run(Communicator& group, Store& files, const std::string& folder);
/// Whether name_run() might give this name to a run in `folder`.
bool is_local_name_for(std::string_view name, const std::string& folder);

struct RecordedBranch {
  Lineage lineage;
  std::vector<std::string> warnings;
};

/// Collective. Adds a branch to the record, and sets aside the run folder's steps that it leaves
/// behind. The job's state comes from the step `base`.
RecordedBranch add_branch(Communicator& group, Store& files, const Lineage& known,
                          const Branch& branch, std::int64_t base);

}  // namespace shardwright
