#pragma once

#include "runtime/checkpointer/folder/retries.h"
#include "runtime/checkpointer/run.h"

namespace shardwright {

/// One call of Run::resume(). What it refers to must outlive it.
class Resume {
 public:
  Resume(Run& run, const Target& target, const ResumeOptions& options);

  /// Collective.
  Resumption run();

 private:
  /// What a load that failed may have left in the target.
  class Overwriting {
   public:
    /// What an older step lacks, with the policy's leave, it cannot put right.
    void require_covered_by(const LoadReport& report, const std::string& path) const;
    void note(const LoadReport& report);
    bool has_begun() const { return spared_.has_value(); }

   private:
    std::optional<std::vector<std::string>> spared_;
  };

  void require_nothing_unseen(std::int64_t candidate) const;
  bool is_candidate(const std::string& name, std::int64_t number) const;
  BeforeWriting guard_for(const std::string& path);
  bool try_local(const LocalStep& step);
  bool try_durable(const SavedStep& step);
  void pass_over(const std::string& name, std::int64_t number, std::string reason);
  [[noreturn]] void fail_unreadable(const Error& error, std::int64_t step) const;
  Resumption without_own_step(bool is_first_try);
  Resumption start_afresh();
  std::string describe_absent_steps() const;
  void explain();
  std::uint64_t version_of(const std::string& path) const;
  std::string source_of(const std::string& path) const;
  LoadOptions loading(const Policy& policy) const;

  Run& run_;
  Communicator& group_ = run_.group();
  const std::string& folder_ = run_.folder_;
  Target target_;
  const ResumeOptions& options_;
  /// The options that the ranks must agree on, in words.
  std::string arguments_;
  Run::Sighting seen_;
  Resumption resumption_;
  /// Whether the step that was loaded is a local one.
  bool is_local_ = false;
  Overwriting overwriting_;
  std::set<std::string> passed_;
  Retries retries_;
};

}  // namespace shardwright
