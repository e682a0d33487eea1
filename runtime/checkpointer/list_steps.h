#pragma once

#include <string>
#include <vector>

#include "formats/store/store.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// One save of a step, in one tier. docs/reference/command.md says what the words mean.
struct ListedStep {
  std::int64_t number = 0;
  std::string tier;
  std::string state;
  std::int64_t bytes = 0;
  /// Of its last change, in seconds since 1970.
  std::int64_t time = 0;
  /// Of a local step: on how many of the group's hosts its rarest file is.
  int copies = 0;
  std::string path;
};

struct StepListing {
  /// Oldest first.
  std::vector<ListedStep> steps;
  /// The run's directory on the hosts; empty if it has none.
  std::string local_directory;
  std::vector<std::string> warnings;
};

/// Collective. Reads indexes, and no payload. If `local` is empty, the hosts look where the run's
/// last job kept its steps.
StepListing list_steps(Communicator& group, Store& files, const std::string& folder,
                       const std::string& local);

/// For one who is about to take a run folder's newest step: a warning, unless this host can tell
/// that there is no newer local one. Empty for any other path.
std::string describe_undrained_steps(Store& files, const std::string& folder);

}  // namespace shardwright
