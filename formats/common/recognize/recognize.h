#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/store/store.h"

namespace shardwright {

/// The first bytes of a file: enough to tell its format.
std::string read_head(const File& file);
/// `text` without a byte-order mark and the white space that follows.
std::string_view skip_text_lead(std::string_view text);
/// The length of the `//` or `/*` comment that `text` starts with, or 0.
std::size_t comment_size(std::string_view text);
/// Turns the comments that editors allow in JSON into spaces.
void blank_comments(std::string& json);
/// Whether a file that starts so is known to be something else, such as a failed download.
bool is_no_checkpoint(std::string_view head);
/// Throws the FormatError for a file that is not what is `expected`, saying what it is where that
/// is known.
[[noreturn]] void refuse_unknown_file(const File& file,
                                      std::string_view expected = "a checkpoint in a known format");

/// Of the names in a directory, each that stands for a whole checkpoint: an index, or the usual
/// weights file of a model folder.
std::vector<std::string> checkpoint_names(const std::vector<std::string>& names);
/// The first few names, quoted, and how many more there are.
std::string list_briefly(const std::vector<std::string>& names);

}  // namespace shardwright
