#pragma once

#include <shardwright/value.h>

#include "formats/store/store.h"

namespace shardwright {

/// The largest JSON file that read_json_state() takes.
inline constexpr std::int64_t kLargestJsonState = 32 << 20;

/// A JSON file as a state tree. NaN, infinities and integers too long for 64 bits, all of which
/// Python writes, become text. Throws FormatError.
Value read_json_state(const File& file);

}  // namespace shardwright
