#pragma once

#include <limits>
#include <set>

#include "formats/common/writer.h"

namespace shardwright {

/// Tells apart the saves that have stood at `path`; 0 if no native checkpoint can be opened there.
std::uint64_t step_version(Store& files, const std::string& path);

/// What a job knows of its run folder. Only rank 0's is used, by one save at a time.
struct RunHistory {
  std::string folder;
  int keep = 0;
  std::int64_t keep_every = 0;

  /// The steps that were there when the job first looked or last resumed, and those that it has
  /// saved since. Any others are another job's, and are not set aside.
  std::optional<std::set<std::int64_t>> known;
  /// The step that the job's state comes from.
  std::int64_t base = std::numeric_limits<std::int64_t>::max();
  /// Saving the same step again replaces this very checkpoint. Taken before the step is read or
  /// published, since afterwards it might be that of another job's save.
  std::uint64_t base_version = 0;
};

/// Writes a native checkpoint out of sight, and publishes it as a step of the run.
std::unique_ptr<Writer> make_step_writer(const WriteRequest& request, std::int64_t step,
                                         std::shared_ptr<RunHistory> history);

}  // namespace shardwright
