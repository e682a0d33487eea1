#pragma once

#include "formats/common/publish/lineage.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// What the group's hosts have of one save, taken together.
struct LocalStep {
  enum class State {
    whole,       ///< It was committed, and each of its files is on some host.
    partial,     ///< It was committed, but some files are only on hosts that are not here.
    unfinished,  ///< No host here has its commit mark, or its save died before the record.
    stale,       ///< The run has since gone back before it, or saved it again.
    unrecorded,  ///< It was saved, but by a job that this record of the run does not list.
  };

  /// Its directory on the hosts, and what the name of that says.
  std::string path;
  std::string branch;
  std::int64_t number = 0;
  State state = State::unfinished;
  /// Whether a live process is writing it.
  bool is_locked = false;
  /// Of one copy of the files that were found.
  std::int64_t bytes = 0;
  /// Of its commit, or else of its last change, in seconds since 1970.
  std::int64_t time = 0;
  std::int64_t files = 0;
  std::int64_t files_found = 0;
  /// On how many hosts its rarest file is.
  int copies = 0;

  /// Whether it is one of the run's present steps.
  bool was_committed() const { return state == State::whole || state == State::partial; }
};

struct LocalSurvey {
  /// Newest first.
  std::vector<LocalStep> steps;
  /// A sentence for each thing that a host could not look at.
  std::vector<std::string> faults;
  /// The newest step whose own directory is among those things.
  std::int64_t newest_unreadable = -1;

  /// Whether the run's last job kept local steps, of which these hosts have none.
  bool misses_last_job(const Lineage& lineage) const;
};

/// Collective. What the hosts have in the run's `directory`, which need not exist.
LocalSurvey survey_hosts(Communicator& group, Store& files, const std::string& directory,
                         const Lineage& lineage);

/// Collective. Rank 0's record, or where each host has a run folder of its own, the newest.
Lineage read_lineage_together(Communicator& group, Store& files, const std::string& folder);
/// Whether the hosts might each have their own folder at this path.
bool may_be_hosts_own(Store& files, const std::string& folder);

}  // namespace shardwright
