#pragma once

#include <string>
#include <vector>

#include "formats/publication.h"

namespace shardwright::native {

/// Clears what ended writes left in the destination, and refuses it if `request` may not write
/// there. Returns the names of the files of the checkpoint that is to be replaced.
std::vector<std::string> examine_destination(FileSystem& files, const WriteRequest& request,
                                             const Publication& publication);

/// The names of the data files of the checkpoint that is in the destination now.
std::vector<std::string> replaced_data_files(FileSystem& files, const WriteRequest& request);

}  // namespace shardwright::native
