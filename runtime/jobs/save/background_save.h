#pragma once

#include <unistd.h>

#include <future>
#include <mutex>
#include <thread>

#include "runtime/jobs/save/save_plan.h"

namespace shardwright {

/// Work that goes on writing to a run folder after its save has ended. A later save does not wait
/// for it, but whatever reads the folder does, and so does the end of the process. Any thread may
/// call it.
class Sequel {
 public:
  virtual ~Sequel() = default;
  virtual const Group& group() const = 0;
  virtual const std::string& folder() const = 0;
  virtual void join() = 0;
  /// Joins, and throws the error, if nobody has had it.
  virtual void finish() = 0;
  /// Whether finish() would do nothing.
  virtual bool is_over() = 0;
};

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

  /// Waits for the saves to `path`, or into the folder `path`, and for their sequels.
  static void finish_saves_to(const Group& group, const std::string& path);
  /// Waits for all that a save to `path` must follow: also for the group's pending save, which for
  /// a process on its own is the calling thread's, and for other steps of the same run.
  static void finish_pending(const Group& group, const std::string& path);

  /// Waits for every save and sequel, and prints the errors that nobody has had.
  static void await_all();
  /// What the end of the process does: await_all(). If the end is orderly and an error has been
  /// printed, it exits.
  static void finish_all(bool is_orderly);

  /// Makes the end of the process, or of MPI, call finish_all().
  static void watch_exit(Communicator& group);
  /// Keeps it until it is over.
  static void add_sequel(std::shared_ptr<Sequel> sequel);
  /// Waits for those into a folder, and leaves their errors to their owners.
  static void join_sequels(const std::string& folder);
  /// await_all() prints the last warning about each subject, unless that is empty.
  static void warn_at_exit(const std::string& subject, std::string warning);
  /// How many threads work behind the training, unless the user has `wished` for a number.
  static int threads_for(Communicator& group, int wished);

  /// Logs or prints a warning that no report can carry.
  static void warn(const std::string& warning);
  static void print_warning(const std::string& warning);
  /// From now on, each warning of each save goes to `logger` once, on rank 0, from a thread that
  /// has waited for the save. Without one, those that no wait() has returned are printed.
  static void log_warnings_with(Logger logger);

 private:
  struct Work;

  explicit BackgroundSave(const SaveTask& task);
  static void finish_where(const Group& group,
                           const std::function<bool(const BackgroundSave&)>& test);
  static void finish_writes_to(const Group& group, const std::string& path);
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
