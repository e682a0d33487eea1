#pragma once

// runtime/checkpointer/ keeps a training run's steps, in its folder (folder/) and on the hosts' own
// disks (local/): it saves the next one, and finds the one to resume from. It may use every job.
// Start with Run, below, and with resume.cpp.

#include <shardwright/checkpointer.h>
#include <shardwright/error.h>

#include "runtime/checkpointer/local/local_tier.h"

namespace shardwright {

/// A Checkpointer, through given stores.
class Run {
 public:
  Run(Stores stores, const std::string& folder, CheckpointerOptions options);

  Resumption resume(const Target& target, const ResumeOptions& options);
  Resumption resume(Dict& state, const ResumeOptions& options) {
    return resume(Target{&state}, options);
  }
  SaveReport save(std::int64_t step, const Dict& state);
  PendingSave async_save(std::int64_t step, const Dict& state);
  void wait() const;
  void drain();
  std::vector<std::int64_t> steps() const { return look("").numbers(); }

 private:
  friend class Resume;

  /// Both tiers at one moment.
  struct Sighting {
    /// In the run folder.
    std::vector<std::string> names;
    /// Without those that the run has left behind.
    std::vector<SavedStep> steps;
    Lineage lineage;
    LocalSurvey local;

    /// As Checkpointer::steps().
    std::vector<std::int64_t> numbers() const;
  };

  Communicator& group() const { return options_.group.communicator(); }
  /// Collective. What rank 0 sees in the folder. The ranks must pass equal `arguments`.
  std::vector<std::string> list(std::string_view arguments) const;
  Sighting look(std::string_view arguments) const;
  /// Collective. Refuses ranks that differ in their folders, their local tiers or `arguments`, and
  /// otherwise returns what `then` gives on rank 0.
  std::vector<std::string> agree(std::string_view arguments,
                                 const std::function<std::vector<std::string>()>& then) const;
  /// Notes a resume.
  void go_on_from(const Sighting& seen, const RunBase& base);
  void start_local_tier();
  SaveTask task_for(std::int64_t step, const Dict& state);

  Stores stores_;
  CheckpointerOptions options_;
  std::string folder_;
  Store& files_ = stores_.files();
  std::shared_ptr<RunHistory> history_;
  /// Null without CheckpointerOptions::local.
  std::shared_ptr<LocalTier> local_;
};

}  // namespace shardwright
