#pragma once

// runtime/checkpointer/local/ keeps a run's steps on the hosts' own disks. It may use every job,
// and folder/. Start with LocalTier::save(), which puts the rest in order: local_write.cpp makes
// the copies, survey.h finds what the hosts hold between them, and drains.h takes some steps to the
// run folder.

#include <map>

#include <shardwright/checkpointer.h>

#include "runtime/checkpointer/folder/step_writer.h"
#include "runtime/checkpointer/local/drain_step.h"
#include "runtime/checkpointer/local/drains.h"
#include "runtime/checkpointer/local/hosts.h"
#include "runtime/checkpointer/local/survey.h"
#include "runtime/jobs/load/load.h"

namespace shardwright {

/// The step that a job's state comes from.
struct RunBase {
  /// Nothing on a first start.
  std::optional<std::int64_t> step;
  /// As in RunHistory.
  std::uint64_t version = 0;
  /// Its directory on the hosts; empty if it came from the run folder.
  std::string local_path;
  /// Whether the run folder has a step of its own with that number.
  bool is_durable = false;
};

/// The local steps of one Checkpointer. All calls are collective, and one is made at a time, unless
/// they say otherwise.
class LocalTier {
 public:
  /// Not collective. Checks the options, and touches no file.
  LocalTier(Stores stores, std::string folder, const CheckpointerOptions& options);

  /// Not collective. What all ranks must agree on, in words.
  std::string describe() const;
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
  /// Not collective. The next save begins a branch, from there. No drain may be under way.
  void resume_from(const RunBase& base);

  /// On any thread, over the job's group.
  SaveReport save(Job& job, WriteRequest& request, SaveReport report, std::int64_t step,
                  bool is_preempted);
  /// Drains the step that was last saved or resumed, or else the run's newest, and all that are
  /// due. It does not wait.
  void drain();
  /// Throws IoError if a step is due, and cannot be drained because its other hosts are away.
  void require_none_stranded();

 private:
  static constexpr std::int64_t kNoBase = std::numeric_limits<std::int64_t>::max();

  std::optional<Drain::Need> need_of(std::int64_t step) const;
  std::string directory(const Lineage& lineage) const;
  LocalSurvey survey_over(Communicator& group) const;
  bool can_continue_branch(Communicator& group, const LocalSurvey& survey, bool goes_back);
  LocalSurvey begin_branch(Communicator& group, std::int64_t step,
                           std::vector<std::string>& warnings);
  std::string write_step(Job& job, WriteRequest& request, SaveReport& report, std::int64_t step);
  void record_branch(Communicator& group, std::int64_t step, std::vector<std::string>& warnings);
  void queue_missed_drains(const LocalSurvey& survey, std::int64_t newest);
  const LocalStep* choose_to_drain(const LocalSurvey& survey) const;
  bool drain_and_prune(Communicator& group);
  void prune(Communicator& group, const LocalSurvey& survey);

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
  /// Of the step that was last saved or resumed: its number, and its directory if it is local.
  std::int64_t base_ = kNoBase;
  std::string base_path_;
  /// Whether the run folder has a save of that step, or is to get one.
  bool is_base_durable_ = false;
  /// Whether the next step is due because of what the run folder has set aside for it.
  bool owes_drain_ = false;

  // On rank 0: what is known of other writers to the run.
  std::shared_ptr<std::atomic<bool>> is_superseded_ = std::make_shared<std::atomic<bool>>();
  std::int64_t lineages_written_ = 0;
  std::set<std::string> known_branches_;
  /// On rank 0, by path: what to say of each step that is due, but is not whole on these hosts.
  std::map<std::string, std::string> stranded_;
};

}  // namespace shardwright
