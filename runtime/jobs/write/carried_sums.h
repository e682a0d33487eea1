#pragma once

#include "runtime/engine/job.h"
#include "runtime/jobs/write/progress_notes.h"

namespace shardwright {

/// Carries the sums of what was read of the source from a write to the one that resumes it. One
/// checksum may span bytes that each of them has copied, and only both sums together verify it.
class CarriedSums {
 public:
  explicit CarriedSums(Job& job) : job_(job) {}

  /// On rank 0: takes in what earlier writes have noted of these files.
  void restore(const NotedProgress& noted, const FileVersions& sources);
  /// Notes what this rank has read since the last call. Throws if that was damaged, or has changed.
  void note(ProgressNotes& notes);
  /// Collective, after the last note(). Reads what it takes to join the sums of all legs and
  /// writes.
  void bridge(bool has_resumed);
  /// Adds all of that to this rank's account.
  void add_to(ReadAccount& account);

 private:
  Job& job_;
  Ledger::Ranges held_;
  std::int64_t noted_unverified_ = 0;
  std::int64_t earlier_unverified_ = 0;
  std::int64_t bytes_bridged_ = 0;
};

}  // namespace shardwright
