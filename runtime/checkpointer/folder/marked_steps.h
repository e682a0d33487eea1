#pragma once

#include "formats/common/publish/directory_lock.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/publish/write_lock.h"

// How steps come and go where a directory cannot be renamed in one step, as in a bucket.
//
// A step is written in its own directory, and joins the run when its index appears. It leaves the
// run when its index goes. Before either, the run folder gets a StepMark. A marked step without an
// index is no step; an unmarked one is a damaged step. The mark also tells the next save what to
// finish.
namespace shardwright {

/// The mark of a step that is being saved. It is locked, as a write's own lock is.
class SavingMark {
 public:
  SavingMark(std::string folder, std::string step, std::uint64_t id);

  void claim(Store& files) { lock_.take(files); }
  /// Removes the mark, unless the write has left files that the next save must clear.
  void release(Store& files) noexcept;
  /// For another save: clears what the write has left, and the mark, if it is not running.
  void clear_if_ended(Store& files);

 private:
  bool has_hidden_files(Store& files) const;

  std::string step_path_;
  std::uint64_t id_;
  WriteLock lock_;
};

/// A step on its way out of the run. The caller holds the run folder's lock throughout.
class Departure {
 public:
  /// Stores the mark, which lists the step's files. The step is still whole. They are to be moved
  /// to the directory `aside`, or if that is empty, removed.
  Departure(Store& files, const DirectoryLock& run, const std::string& step, std::uint64_t id,
            const std::string& aside);
  /// One that an earlier save has begun.
  Departure(Store& files, const DirectoryLock& run, const StepMark& mark);

  void remove_index();
  /// Once the index has been removed or replaced, moves or removes the files. If it has not, the
  /// step stays. Either way the mark goes.
  void finish();

 private:
  bool is_still_standing() const;

  Store& files_;
  const DirectoryLock& run_;
  std::string mark_path_;
  std::string step_path_;
  // What the mark holds.
  std::string target_;
  std::vector<std::string> moved_;
  std::vector<std::string> removed_;
};

/// Finishes the departures that earlier saves have begun.
void finish_departures(Store& files, const DirectoryLock& run);

/// That, and clears the saves that have ended, if `names` of the run folder show any.
void clear_marks(Store& files, const std::string& folder, const std::vector<std::string>& names);

}  // namespace shardwright
