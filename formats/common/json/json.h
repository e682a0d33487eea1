#pragma once

#include <shardwright/value.h>

#include "formats/common/json/parse_json.h"
#include "formats/store/store.h"

// JSON as it is found in model folders. Python writes NaN, Infinity and integers of any length, and
// editors add comments and byte-order marks; simdjson, which does the parsing, takes none of those.
namespace shardwright {

/// Removes the first token from `json`, which is not empty, and returns it: a string with its
/// quotes, a word or number, a comment, white space, or one other character.
std::string_view take_json_token(std::string_view& json);
/// Whether a token is white space or a comment.
bool is_json_filler(std::string_view token);
/// Whether a word is a number that Python writes, but that a JSON parser refuses.
bool is_beyond_json(std::string_view word);

/// `text` without its byte-order mark and comments, and with numbers that are beyond JSON quoted.
std::string strict_json(std::string_view text);

/// The largest JSON file that read_json_state() takes.
inline constexpr std::int64_t kLargestJsonState = 32 << 20;
/// parse_json() of a file. Throws FormatError.
Value read_json_state(const File& file);

}  // namespace shardwright
