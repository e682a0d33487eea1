#pragma once

#include <string>
#include <vector>

#include "formats/common/format.h"

// Formats that are not read, but that users will try. Each function gives a clause that says what
// the thing is and what to do about it, or nothing if it is not known.
namespace shardwright {

std::string describe_other_file(const File& file);
/// For a zip without torch.save's pickle, by the names of its members.
std::string describe_other_zip(const std::vector<std::string_view>& members);
std::string describe_other_directory(const Directory& directory);

/// The extension of `path`, if it promises a file that no write makes; else null.
const Extension* other_extension(std::string_view path);

}  // namespace shardwright
