#pragma once

#include <cstddef>

#include <shardwright/dtype.h>

namespace shardwright {

/// Converts `count` adjacent elements, at any alignment, as PyTorch does on the CPU. Requires
/// two different dtypes that can_cast(), and ranges that do not overlap.
void cast_elements(DType from, const std::byte* source, DType to, std::byte* target,
                   std::int64_t count);

}  // namespace shardwright
