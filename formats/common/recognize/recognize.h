#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/store/store.h"

// Telling what a file is from its first bytes, and saying so when it is not what was expected.
// other_formats.h knows the formats that users will try but that are not read.
namespace shardwright {

/// The first bytes of a file: enough to tell its format.
std::string read_head(const File& file);
/// `text` without a byte-order mark and the white space that follows.
std::string_view skip_text_lead(std::string_view text);
/// The text of a file that holds one name or number, without the white space around it.
std::string read_tag(const File& file);
/// Whether a file that starts so is known to be something else, such as a failed download.
bool is_no_checkpoint(std::string_view head);
/// Throws the FormatError for a file that is not what is `expected`, saying what it is where that
/// is known.
[[noreturn]] void refuse_unknown_file(const File& file,
                                      std::string_view expected = "a checkpoint in a known format");

/// The first few names, quoted, and how many more there are.
std::string list_briefly(const std::vector<std::string>& names);

}  // namespace shardwright
