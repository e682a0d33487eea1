#pragma once

#include <string>
#include <vector>

#include "formats/store/store.h"

namespace shardwright::native {

/// The names of the data files of all the shards that an index lists. It verifies the tables a
/// little at a time, since they hold all of the checkpoint's plain values. Throws FormatError if
/// the file is not a sound index of this version.
std::vector<std::string> listed_data_files(const File& index);

}  // namespace shardwright::native
