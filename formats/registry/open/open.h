#pragma once

#include <string>

#include "formats/common/format.h"
#include "formats/registry/steps/step_scope.h"

// From a path to a catalog. This decides which file or files of a directory are the checkpoint, and
// which format reads them. Nothing here is collective.
namespace shardwright {

/// Recognises the file or directory at `path` by its content and reads its catalog. A path that
/// does not exist may be a pattern of the shell, for per-rank files. `payload` reads from `files`,
/// and is asked only where a format must know whether tensors are equal. Throws IoError or
/// FormatError, naming the file and the cause.
Catalog open_checkpoint(Store& files, const std::string& path, PayloadReader& payload,
                        StepScope scope = StepScope::whole);

/// The names in a run folder, without the steps that have a StepMark and no index: those are still
/// being saved, or are on their way out.
std::vector<std::string> without_unfinished_steps(const Directory& run);
/// The names without the steps, also those set aside, whose objects have all been removed. Some
/// servers go on listing those. It takes a request for each step.
std::vector<std::string> without_emptied_steps(const Directory& run);
/// The path of the newest step in a directory; empty if it has none.
std::string newest_step_of(const Directory& run);
/// The newest step of a run folder, and any other path as it is.
std::string newest_step_in(Store& files, const std::string& path);

// A native checkpoint's index is all that opening it needs, so one rank can read that for all.

/// The index of the directory, or empty if it has to be opened by open_checkpoint().
std::string read_shared_index(const Directory& directory);
/// The catalog that open_checkpoint() would give, without a call to any store.
Catalog open_shared_index(std::string_view index, const std::string& directory);

}  // namespace shardwright
