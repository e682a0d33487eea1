#pragma once

#include <optional>
#include <string>

#include "formats/store/store.h"

// What one host keeps of a run: a directory for each step, with the index and some of the data
// files of a native checkpoint. docs/reference/local-steps.md specifies the names.
namespace shardwright {

/// The name of a step's directory. No two saves have the same.
struct LocalName {
  std::int64_t number = 0;
  /// Branch::id.
  std::string branch;
  /// Counts the saves of the branch.
  std::int64_t sequence = 0;

  /// Nothing if this is not such a name.
  static std::optional<LocalName> parse(std::string_view name);
  std::string text() const;
};

/// The empty file which says that every host has synced its part of a step with `files` data files.
std::string commit_mark_name(std::int64_t files);
/// That number; nothing for another name.
std::optional<std::int64_t> files_in_commit_mark(std::string_view name);

/// The file that a host keeps locked while it writes a step.
std::string host_lock_name(int host);
bool is_host_lock_name(std::string_view name);

/// Makes a directory and its parents, so that they last through a power cut.
void make_lasting_directory(Store& files, const std::string& path);
/// Removes a step's directory, if it is there. A file that is no part of the step keeps it.
void remove_local_step(Store& files, const std::string& path);

}  // namespace shardwright
