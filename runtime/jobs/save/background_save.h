#pragma once

#include <unistd.h>

#include <future>
#include <mutex>
#include <thread>

#include "runtime/jobs/save/save_plan.h"

namespace shardwright {

/// The part of an asynchronous save that follows the copy. A thread writes and commits, and needs
/// no further call. It lives at least until somebody has been given its outcome; failing that, the
/// end of the process or of MPI waits for it. Any thread may wait.
class BackgroundSave {
 public:
  using Logger = void (*)(const std::string& warning);

  /// Collective. The thread works on `background`. Without that, the save is done on return.
  static std::shared_ptr<BackgroundSave> start(const SaveTask& task, SavePlan plan,
                                               CompleteRequest complete,
                                               std::shared_ptr<Communicator> background,
                                               const Stopwatch& stopwatch);
  ~BackgroundSave();

  /// Collective.
  bool done();
  SaveReport wait();

  // These two throw the error of a save by the same ranks, unless somebody has had it.

  /// Waits for the saves to `path`, or into the folder `path`.
  static void finish_saves_to(const Group& group, const std::string& path);
  /// Waits for all that a save to `path` must follow: also for the group's pending save, which for
  /// a process on its own is the calling thread's, and for other steps of the same run.
  static void finish_pending(const Group& group, const std::string& path);

  /// Waits for every save, and prints the errors that nobody has had.
  static void await_all();
  /// What the end of the process does: await_all(). If the end is orderly and an error has been
  /// printed, it exits.
  static void finish_all(bool is_orderly);

  /// From now on, each warning of each save goes to `logger` once, on rank 0, from a thread that
  /// has waited for the save. Without one, those that no wait() has returned are printed.
  static void log_warnings_with(Logger logger);

 private:
  struct Work;

  explicit BackgroundSave(const SaveTask& task);
  static void finish_where(const Group& group,
                           const std::function<bool(const BackgroundSave&)>& test);
  bool has_ranks_of(const Group& group) const;
  void join();
  /// wait() for a caller who did not ask after this save: an error says which save it is of.
  void finish_unasked();
  void log_warnings(Logger logger);

  const pid_t process_ = getpid();
  const std::thread::id thread_ = std::this_thread::get_id();
  Group group_;
  std::string path_;
  std::string absolute_path_;
  // The thread sets these two.
  SaveReport report_;
  std::optional<Outcome> failure_;
  std::atomic<bool> has_logged_ = false;
  std::mutex mutex_;
  /// Null once the thread has been joined.
  std::unique_ptr<Work> work_;
  /// Comes last, since destroying it waits for the thread.
  std::shared_future<void> saving_;
};

}  // namespace shardwright
