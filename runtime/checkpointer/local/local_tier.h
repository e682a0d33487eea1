#pragma once

// runtime/checkpointer/local/ keeps a run's steps on the hosts' own disks. It may use every job,
// and folder/. Start with LocalTier::save(), which puts the rest in order: local_write.cpp makes
// the copies, survey.h finds what the hosts hold between them, and drains.h takes some steps to the
// run folder.

#include <shardwright/checkpointer.h>

#include "runtime/checkpointer/folder/step_writer.h"
#include "runtime/checkpointer/local/drains.h"
#include "runtime/checkpointer/local/hosts.h"
#include "runtime/checkpointer/local/survey.h"
#include "runtime/jobs/load/load.h"

namespace shardwright {

/// The local steps of one Checkpointer. All calls are collective, and one is made at a time, unless
/// they say otherwise.
class LocalTier {
 public:
  /// Not collective. Checks the options, and touches no file.
  LocalTier(Stores stores, std::string folder, const CheckpointerOptions& options);

  /// Not collective. What all ranks must agree on, in words.
  std::string describe() const;
  /// Not collective. The run's directory on each host.
  std::string directory(const Lineage& lineage) const;
  /// Also while a save is pending.
  LocalSurvey survey(const Lineage& lineage) const;
  /// A warning if the hosts have steps of other runs by this one's name, or else empty.
  std::string describe_namesakes() const;

  /// Comes before any of the rest, on the caller's thread. Refuses too few hosts.
  void meet_hosts();
  bool has_met_hosts() const { return hosts_.has_value(); }
  /// Throws LostStep for a step that is proven to be damaged.
  LoadReport load(const std::string& path, const Target& target, const LoadOptions& options,
                  const BeforeWriting& before_writing) const;
  /// Not collective. The next save begins a branch, from the step `base` if there is one.
  /// `base_version` is as in RunHistory. No drain may be under way.
  void resume_from(std::optional<std::int64_t> base, std::uint64_t base_version);

  /// On any thread, over the job's group.
  SaveReport save(Job& job, WriteRequest& request, SaveReport report, std::int64_t step,
                  bool is_preempted);
  /// Queues the newest step, unless the run folder has it, and starts the drains.
  void drain_newest();

 private:
  std::optional<Drain::Need> need_of(std::int64_t step) const;
  void begin_branch(Communicator& group, Store& files, std::int64_t step);
  std::vector<SavedStep> record_branch(Communicator& group, Store& files, std::int64_t step,
                                       std::vector<std::string>& warnings);
  void queue_missed_drains(const LocalSurvey& survey, const std::vector<SavedStep>& durable);
  void remove_leftovers(Communicator& group, Store& files);
  void prune(Communicator& group, Store& files, const LocalSurvey& survey);
  void remove_steps(Communicator& group, Store& files,
                    const std::function<std::vector<std::string>()>& choose);
  std::string path_of(const std::string& name) const;

  Stores stores_;
  std::string folder_;
  Group group_;
  std::string local_;
  int copies_;
  std::optional<std::int64_t> durable_every_;
  int keep_local_;
  JobOptions job_options_;
  std::shared_ptr<RunHistory> history_;
  std::optional<Hosts> hosts_;
  std::shared_ptr<Drains> drains_;

  // The branch that this job saves to.
  Lineage lineage_;
  std::string branch_;
  bool is_recorded_ = false;
  std::int64_t saves_ = 0;
  /// The step that the job's state comes from.
  std::int64_t base_ = std::numeric_limits<std::int64_t>::max();
};

}  // namespace shardwright
