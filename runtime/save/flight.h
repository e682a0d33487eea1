#pragma once

#include <unistd.h>

#include "runtime/save/save_plan.h"

namespace shardwright {

/// The part of an asynchronous save that follows the copy. It lives at least until somebody has
/// had its outcome; failing that, the end of the process or of MPI waits for it.
class Flight {
 public:
  /// Collective. With `background`, a thread does all the rest on that communicator. Without, the
  /// thread only fills this rank's files, and the caller's calls do what takes other ranks.
  static std::shared_ptr<Flight> start(const SaveTask& task, SavePlan plan,
                                       std::shared_ptr<Communicator> background,
                                       const Stopwatch& stopwatch);
  ~Flight();

  // These are collective.
  bool done();
  SaveReport wait();
  /// wait(), unless that has been called, with an error that says which save it is of.
  void finish_unasked();
  /// What the end of the process does. If that is orderly and a save has failed, it exits.
  static void finish_all(bool is_orderly);

 private:
  struct Work;

  Flight() = default;
  void land();

  const pid_t process_ = getpid();
  std::string path_;
  /// Null once it has landed.
  std::unique_ptr<Work> work_;
  SaveReport report_;
  std::optional<Outcome> failure_;
  bool is_told_ = false;
};

}  // namespace shardwright
