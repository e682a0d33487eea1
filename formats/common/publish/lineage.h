#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/common/publish/directory_lock.h"

// Which of the steps on the hosts' own disks belong to a run.
//
// A host may be away while the run goes back to an older step, or is begun anew, and then return
// with steps that look newer than any. Nobody could remove those, so the run folder has a record
// that tells them apart. docs/reference/local-steps.md specifies its file.
namespace shardwright {

/// The steps that one job saves, for as long as it does not go back.
struct Branch {
  std::string id;
  std::int64_t first_step = 0;
  /// The earlier branches' steps beyond this one are stale.
  std::int64_t inherits_up_to = 0;
  /// CheckpointerOptions::local. Empty if the job saves to the run folder alone.
  std::string local;
};

struct Lineage {
  /// Counts the changes to the record; 0 if the folder has none.
  std::int64_t revision = 0;
  /// Of the run's directory on each host. Empty if it has none yet.
  std::string name;
  /// The run folder. In a copy of a run, it is the original's, and there is no name or branch.
  std::string folder;
  /// Oldest first.
  std::vector<Branch> branches;
  /// The run folder's steps that the last branch has gone back before, until they are set aside.
  std::vector<std::string> left_behind;

  std::optional<std::size_t> position_of(std::string_view branch) const;
  /// Whether a later branch has gone back before this step of the branch at `position`.
  bool is_stale(std::size_t position, std::int64_t step) const;
  /// The names of the run folder without `left_behind`.
  std::vector<std::string> without_left_behind(std::vector<std::string> names) const;
  /// Where the last job to keep local steps kept them; empty if none has.
  std::string last_local() const;
  bool is_of_copied_run() const { return revision > 0 && name.empty(); }
  std::string file_name() const;
};

bool has_lineage(const std::vector<std::string>& names);
/// The folder need not exist. Throws FormatError for a record that is damaged, or too new.
Lineage read_lineage(Store& files, const std::string& folder);
/// The names in a run folder without Lineage::left_behind. Throws as read_lineage() does.
std::vector<std::string> without_steps_left_behind(Store& files, const std::string& folder,
                                                   std::vector<std::string> names);
/// Stores it under its revision, and removes the earlier ones.
void write_lineage(Store& files, const DirectoryLock& run, const Lineage& lineage);
/// How often this process has done that, for any run.
std::int64_t lineages_written();

/// For a job that has published `step` straight in a folder with a record, coming from the step
/// `base`: notes that the local steps beyond those are stale, unless that is known.
void note_durable_branch(Store& files, const DirectoryLock& run, std::int64_t base,
                         std::int64_t step);

}  // namespace shardwright
