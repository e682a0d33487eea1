#pragma once

// How a conversion goes on after a kill.
//
//   1. It takes over the id and the files of the write that ended (progress_log.h).
//   2. Unless all bytes are to be made from the same as before, it drops them (plan_digest.h).
//   3. It keeps the stretches that read back with the right sums (kept_stretches.h), or the parts
//      that the server still has (upload_files.h), and the ranks share out the rest.
//   4. As it writes, it notes its own progress at the end of each leg (legs.h), together with the
//      sums that are still needed to verify the source (carried_sums.h).

#include "formats/common/publish/progress_log.h"
#include "runtime/jobs/write/carried_sums.h"
#include "runtime/jobs/write/legs.h"
#include "runtime/jobs/write/rank_layouts.h"

namespace shardwright {

/// One rank's side of that. Unless begin() has made it active, it leaves a write as it is. What it
/// refers to must outlive it.
class Resumer {
 public:
  Resumer(Job& job, Store& files, WriteRequest& request)
      : job_(job), files_(files), request_(request), sums_(job) {}

  /// The bytes of a leg that SHARDWRIGHT_RESUME_STEP asks for, or 0.
  static std::int64_t wished_step();
  /// Whether a conversion of these tensors is large enough.
  static bool is_worthwhile(std::span<const NamedEntry> tensors, std::int64_t step);

  /// Collective, before the destination is prepared. Returns whether it has taken a write over. The
  /// request then has another id, and needs a new writer.
  bool take_over(const std::string& directory, const std::string& format);
  /// Collective, once it is prepared. Returns false if the write that was taken over is of no use.
  /// It is then to be abandoned, and another begun.
  bool begin(RankLayouts& layouts, std::int64_t step);

  bool is_active() const { return is_active_; }
  bool has_resumed() const { return has_resumed_; }
  /// The longest stretch, which is what one damaged byte costs.
  std::int64_t longest_stretch() const;
  /// What the earlier writes have noted, by file. Only rank 0 has the uploads.
  const std::map<std::size_t, std::vector<SummedRange>>& stretches() const { return stretches_; }
  std::map<std::size_t, BegunUpload> take_uploads() { return std::move(noted_.uploads); }
  /// Of the payload, how much this rank has found whole.
  std::int64_t bytes_kept = 0;

  /// Collective. As RankLayouts::with_streams(). Between legs, while no batch is under way, `note`
  /// tells what this rank has finished since the last time.
  void with_streams(RankLayouts& layouts, const Job::Sources& sources,
                    const std::function<void(const Job::Stream&)>& body,
                    const std::function<void(ProgressNotes&)>& note);
  /// As Job::finish_reading(), with what earlier legs and writes have read.
  ReadAccount finish_reading();

  // On rank 0.

  /// Comes before the write is committed or abandoned. Throws if it is now another's.
  void forget();
  /// Whether there is progress that another write could go on from.
  bool has_progress() const { return log_ && !log_->empty(); }
  /// Whether that is an earlier write's, which this one has not yet compared with its own plan.
  bool is_undecided() const { return request_.resumed && !has_resumed_; }
  /// Once the writer has gone: leaves all files to that write. Returns a sentence that says so,
  /// unless they are another's already.
  std::string leave();

 private:
  bool end_leg(bool has_more, const std::function<void(ProgressNotes&)>& note);

  Job& job_;
  Store& files_;
  WriteRequest& request_;
  CarriedSums sums_;
  Legs legs_;
  std::int64_t step_ = 0;
  bool is_active_ = false;
  bool has_resumed_ = false;
  bool has_noted_ = false;
  std::map<std::size_t, std::vector<SummedRange>> stretches_;
  // On rank 0.
  ProgressLog::Label label_;
  std::unique_ptr<ProgressLog> log_;
  std::string plan_;
  NotedProgress noted_;
};

}  // namespace shardwright
