#pragma once

#include <string>
#include <vector>

#include "formats/store/store.h"

// Formats that are not read, but that users will try. Each function gives a clause that says what
// the thing is and what to do about it, or nothing if it is not known.
namespace shardwright {

std::string describe_other_file(const File& file);
/// For a zip without torch.save's pickle, by the names of its members.
std::string describe_other_zip(const std::vector<std::string_view>& members);
/// `names` are those in the directory.
std::string describe_other_directory(Store& files, const std::string& directory,
                                     const std::vector<std::string>& names);

}  // namespace shardwright
