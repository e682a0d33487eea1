#pragma once

#include <span>

#include "shard/piece.h"

namespace shardwright {

/// How many rows of the source a transposing copy likes to take at once, in bytes of one column.
inline constexpr std::int64_t kTileColumnBytes = 256;
inline constexpr std::int64_t kTileRowBytes = 128;

/// If the innermost of these loops is dense in the source and another is dense in the target, that
/// other one, provided that tiles would pay. Else null.
const Axis* find_transposed_axis(std::span<const Axis> axes, const Conversion& conversion);

/// Puts the columns of a tile, which is within the sizes above, kTileColumnBytes apart in `out`.
void transpose_tile(const std::byte* source, std::int64_t row_stride, std::int64_t rows,
                    std::int64_t columns, std::int64_t element, std::byte* out);

}  // namespace shardwright
