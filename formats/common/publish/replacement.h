#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/common/format.h"
#include "formats/common/publish/directory_lock.h"
#include "formats/common/publish/hidden_files.h"
#include "formats/common/publish/known_files.h"

// Replacing a checkpoint of several files inside its directory, and tidying up after a write that
// did not get to the end of that.
//
// No file system swaps several files at once. So with the DirectoryLock held, a write:
//   1. stores its Replacement as the hidden file "plan";
//   2. moves the old files into the hidden directory "old", the index first;
//   3. moves the new files in from the hidden directory "new", the index last.
// From the first move to the last the directory has no index, and the replacement is "half done". A
// reader then gets an error that says how to recover, and never a mixture of the two checkpoints.
// If the write dies there, the next one finds the plan and moves everything back. But if
// somebody has put other files there meanwhile, it moves nothing.
//
// In a bucket the new data files are uploads, which step 3 completes (open_uploads.h). They end
// with their write, so there only the old checkpoint can be recovered.
namespace shardwright {

/// The suffix of the hidden directory in which a write's files grow under their final names.
inline constexpr std::string_view kStagingSuffix = "new";

/// Which files of a directory a write changes. It is stored before the first change, so that the
/// next write can tidy up if this one is killed.
struct Replacement {
  /// The index of the checkpoint that goes, if there is one.
  std::string old_index;
  /// Moved out of the way first, in this order, starting with the old index.
  std::vector<std::string> leaving;
  /// Then moved in from the staging directory, in this order, ending with the new index.
  std::vector<std::string> arriving;
  /// Data files of either checkpoint, which are removed once no index lists them.
  std::vector<std::string> data_files;
  /// The directory's other files that could be taken for a checkpoint.
  std::vector<std::string> bystanders;
  KnownFiles known;

  /// Fills in the last two, for a directory that has these `names`.
  void note_files(const Formats& formats, Store& files, const HiddenFiles& hidden,
                  const std::vector<std::string>& names);
  void store(Store& files, const HiddenFiles& hidden, bool sync) const;
  /// The one that a write has stored, if there is one.
  static std::optional<Replacement> stored(Store& files, const HiddenFiles& hidden);
  /// Moves the files. From the first move until the last, the directory has no index, unless
  /// nothing is leaving.
  void carry_out(Store& files, const HiddenFiles& hidden, const DirectoryLock& lock,
                 bool sync) const;
};

// The rest is in recovery.cpp.

/// Tidies up after a write that has ended, however far it got: undoes a replacement that is half
/// done, and removes its data files that no index lists, and its hidden files. If that fails, the
/// rest is left for the next write.
void tidy_up_after(const Formats& formats, Store& files, HiddenFiles& hidden) noexcept;

/// tidy_up_after() each write that left files among a directory's `names` and no longer runs.
void clear_ended_writes(const Formats& formats, Store& files, const std::string& directory,
                        const std::vector<std::string>& names);

/// The sorted names in a locked directory, once any replacement that is half done has been undone.
/// Throws if that write may still be running elsewhere, or somebody has put other files in its way.
std::vector<std::string> settled_names(const Formats& formats, Store& files,
                                       const DirectoryLock& lock);

/// Throws a FormatError that says how to recover, if a replacement in the directory is half
/// done.
void refuse_interrupted_replacement(const Directory& directory);

}  // namespace shardwright
