#pragma once

#include <functional>

#include "formats/common/publish/directory_lock.h"
#include "formats/common/publish/step_names.h"

namespace shardwright {

/// Tells apart the saves that have stood at `path`. It is 0 unless that is a native checkpoint, and
/// no link to one: only those are ever removed.
std::uint64_t index_version(Store& files, const std::string& path);

/// Which steps stay in a run folder, as in CheckpointerOptions.
struct Retention {
  int keep = 0;
  std::int64_t keep_every = 0;

  bool is_milestone(std::int64_t step) const { return keep_every > 0 && step % keep_every == 0; }
};

/// The warning that `step` has had the step `name` set aside as `aside`.
std::string describe_set_aside(const std::string& folder, std::int64_t step,
                               const std::string& name, const std::string& aside);

/// Takes steps out of a run folder, for the write `id`. What it refers to must outlive it.
class Retirement {
 public:
  /// `is_in_place` says that directories cannot be renamed there.
  Retirement(Store& files, const DirectoryLock& run, std::uint64_t id, bool is_in_place)
      : files_(files), run_(run), id_(id), is_in_place_(is_in_place) {}

  /// The finished ones, oldest first.
  std::vector<SavedStep> steps() const;
  void remove(const std::string& name) { take_away(name, ""); }
  /// Returns the warning.
  std::string set_aside(const std::string& name, std::int64_t superseding_step);
  /// Removes what is not to be kept of the steps up to `newest`.
  void prune(const Retention& retention, std::int64_t newest);
  /// Another job may move or remove a step at any time, which then is no error of `action`.
  void unless_gone(const std::string& name, const std::function<void()>& action) const;

 private:
  void take_away(const std::string& name, const std::string& aside);
  std::string path_of(const std::string& name) const {
    return path_inside(run_.directory(), name, run_.directory());
  }

  Store& files_;
  const DirectoryLock& run_;
  std::uint64_t id_;
  bool is_in_place_;
};

}  // namespace shardwright
