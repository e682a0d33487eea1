#pragma once

// runtime/checkpointer/folder/ changes and judges a run folder, on one rank: how a step joins it,
// how one leaves, and what a crash leaves behind. It may use every job, and the native format.
// Start with step_writer.cpp.

#include <limits>
#include <set>

#include "formats/common/writer.h"
#include "runtime/checkpointer/folder/retirement.h"

namespace shardwright {

/// The names in a run folder, which need not exist, without those of unfinished steps.
std::vector<std::string> list_run(Store& files, const std::string& folder);

/// Tells apart the saves that have stood at `path`; 0 if no native checkpoint can be opened there.
std::uint64_t step_version(Store& files, const std::string& path);

/// What a job knows of its run folder. Only rank 0's is used, by one save at a time.
struct RunHistory {
  std::string folder;
  Retention retention;
  /// Whether the steps come from the hosts' own disks. They may then come in any order, and none
  /// of them makes the run go back.
  bool is_of_drains = false;
  /// If set, it may refuse a step by throwing. The folder is locked meanwhile.
  std::function<void(Store&)> before_publishing;

  /// The steps that were there when the job first looked or last resumed, and those that it has
  /// saved since. Any others are another job's, and are not set aside.
  std::optional<std::set<std::int64_t>> known;
  /// The step that the job's state comes from.
  std::int64_t base = std::numeric_limits<std::int64_t>::max();
  /// Saving the same step again replaces this very checkpoint. Taken before the step is read or
  /// published, since afterwards it might be that of another job's save.
  std::uint64_t base_version = 0;
  /// Whether the job has saved `base` itself, so that no later step can be one that it has skipped.
  bool has_saved_base = false;

  /// Makes these the known steps.
  void remember(const std::vector<SavedStep>& steps);
};

/// Writes a native checkpoint out of sight, and publishes it as a step of the run.
std::unique_ptr<Writer> make_step_writer(const WriteRequest& request, std::int64_t step,
                                         std::shared_ptr<RunHistory> history);

}  // namespace shardwright
