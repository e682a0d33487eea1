#pragma once

#include "runtime/jobs/open/open_folder.h"

namespace shardwright {

/// For a conversion that is asked for all of `source`. Throws UsageError if it would leave out the
/// state beside the checkpoint, or what a pickled module has beyond its state dict. Gives warnings
/// of files that are named as state but hold none.
std::vector<std::string> require_nothing_left_behind(const OpenedFolder& folder,
                                                     const std::string& source,
                                                     const std::string& destination);

}  // namespace shardwright
