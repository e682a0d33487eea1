#pragma once

#include "formats/common/publish/lineage.h"
#include "runtime/group/communicator.h"

// The two changes that a job with local steps makes to the run folder, apart from its drains.
namespace shardwright {

struct ChangedRecord {
  Lineage lineage;
  std::vector<std::string> warnings;
  /// Whether the run folder has lost an earlier save of the last branch's first step, or all its
  /// steps.
  bool calls_for_drain = false;
};

/// Collective. Gives the run a name on the hosts, if it has none, and sets aside the steps that a
/// killed job has left behind.
ChangedRecord prepare_record(Communicator& group, Store& files, const std::string& folder);
/// Whether that might give this name to a run in `folder`.
bool is_local_name_for(std::string_view name, const std::string& folder);

/// Collective. Adds a branch to the record, and sets aside the run folder's steps that it leaves
/// behind. The job's state comes from the step `base`.
ChangedRecord add_branch(Communicator& group, Store& files, const Lineage& known,
                         const Branch& branch, std::int64_t base);

}  // namespace shardwright
