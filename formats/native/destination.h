#pragma once

#include <string>
#include <vector>

#include "formats/publication.h"

namespace shardwright::native {

/// Refuses a destination that `request` may not write into. Otherwise returns the paths of the
/// files there that the new checkpoint makes obsolete: data files and temporaries of other writes.
std::vector<std::string> examine_destination(FileSystem& files, const WriteRequest& request,
                                             const Publication& publication);

}  // namespace shardwright::native
