#pragma once

#include <atomic>

#include "runtime/checkpointer/folder/step_writer.h"
#include "runtime/checkpointer/local/hosts.h"
#include "runtime/checkpointer/local/survey.h"
#include "runtime/engine/job.h"

namespace shardwright {

/// Whether the checkpoint at `durable` was drained from the very save whose directory on the hosts
/// is `local`, and still has all its files. Two saves of one step may hold different states.
bool is_drained_from(Store& files, const std::string& durable, const std::string& local);

/// Collective. Marks a local save as stale if the run folder has a later save of the same step. The
/// hosts alone cannot tell that, once all that had the later one are away.
void mark_replaced_saves(Communicator& group, Store& files, const std::string& folder,
                         LocalSurvey& survey);

/// Copies local steps to the run folder.
struct StepCopier {
  Stores stores;
  Hosts hosts;
  JobOptions options;
  std::shared_ptr<RunHistory> history;
  /// Set on rank 0 once a step turns out to be stale, or of a run that has been replaced.
  std::shared_ptr<std::atomic<bool>> is_superseded;

  /// Collective. Does nothing if the run folder has that save. Returns its warnings. Throws
  /// LostStep if no later try can succeed.
  std::vector<std::string> operator()(Communicator& group, const std::string& path) const;
};

}  // namespace shardwright
