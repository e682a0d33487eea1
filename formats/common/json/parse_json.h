#pragma once

#include <shardwright/value.h>

// The part of json.h for code that may not know of files.
namespace shardwright {

/// strict_json() as a state tree. Throws Malformed, with the parser's words.
Value parse_json(std::string_view text);

}  // namespace shardwright
