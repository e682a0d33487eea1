#pragma once

#include <deque>
#include <future>
#include <mutex>
#include <set>

#include "runtime/checkpointer/folder/retirement.h"
#include "runtime/jobs/save/background_save.h"

namespace shardwright {

/// A local step that is to be copied to the run folder.
struct Drain {
  enum class Need {
    if_idle,  ///< Any newer step takes its place in the queue.
    due,
    urgent,  ///< The job is about to end, so it goes first.
  };

  /// The step's directory on the hosts.
  std::string path;
  std::int64_t number = 0;
  Need need = Need::due;
};

/// Drains one step after another, on a thread and a communicator of its own.
///
/// The ranks' threads are never at quite the same point. So only rank 0 has the queue, and it tells
/// the others what comes next. Thread-safe.
class Drains final : public Sequel, public std::enable_shared_from_this<Drains> {
 public:
  /// Collective. Copies a step, and returns its warnings.
  using Copy = std::function<std::vector<std::string>(Communicator&, const std::string& path)>;

  /// Collective, on the caller's thread.
  Drains(Group group, std::string folder, Retention retention, Copy copy);

  // On rank 0.

  /// A step that is in the queue already can only become more urgent.
  void add(const Drain& drain);
  /// The paths of the steps that must not be pruned: all in the queue, also those that failed.
  std::set<std::string> pending();
  std::vector<std::string> take_warnings();
  /// Forgets the steps beyond this one. None may be under way.
  void drop_after(std::int64_t step);

  /// Collective over `caller`, whose timeout it takes. Goes once through the queue, in the
  /// background if the ranks can have a thread for that.
  void start(Communicator& caller);

  const Group& group() const override { return group_; }
  const std::string& folder() const override { return folder_; }
  void join() override;
  void finish() override;
  bool is_over() override;

 private:
  struct Queued {
    Drain drain;
    bool is_under_way = false;
    /// In the present pass through the queue.
    bool has_been_tried = false;
    int failures = 0;
    std::optional<Outcome> failure;
  };

  void work();
  void run_pass(Communicator& group);
  bool try_to_drain(Communicator& group, const Drain& drain, bool retries);
  std::optional<Drain> take_next(bool is_first);
  // These two need the mutex to be held.
  void note_outcome(const Drain& drain, std::optional<Outcome> failure, bool is_lost);
  void drop_superseded();

  Group group_;
  std::string folder_;
  Retention retention_;
  Copy copy_;
  /// Null if no further thread can reach the ranks.
  std::shared_ptr<Communicator> background_;

  std::mutex mutex_;
  // On rank 0.
  std::deque<Queued> queue_;
  /// Of a step that is damaged in every copy. A newer drain makes up for it, unless it was due.
  std::optional<Outcome> loss_;
  bool owes_lost_step_ = false;
  std::vector<std::string> warnings_;
  std::size_t worrying_length_ = 4;
  // On every rank.
  int passes_left_ = 0;
  std::chrono::milliseconds timeout_{};
  std::optional<Outcome> failure_;
  /// Comes last, since destroying it waits for the thread.
  std::shared_future<void> working_;
};

}  // namespace shardwright
