#pragma once

#include <string>
#include <vector>

#include "formats/common/publish/publication.h"

namespace shardwright::native {

/// Clears what ended writes left in the destination, and refuses it if `request` may not write
/// there. Returns the names of the files of the checkpoint that is to be replaced.
std::vector<std::string> examine_destination(Store& files, const WriteRequest& request,
                                             const Publication& publication);

/// Looks at the locked destination again, since another job may have saved there meanwhile, and
/// refuses it in the same way. Returns the names of the data files that are to be replaced.
std::vector<std::string> reexamine_destination(Store& files, const WriteRequest& request,
                                               const Publication& publication,
                                               const DirectoryLock& lock);

}  // namespace shardwright::native
