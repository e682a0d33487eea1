#pragma once

#include <span>

#include "shard/piece.h"

namespace shardwright {

/// Whether the target is about to be used.
enum class Stores {
  cached,     ///< It is: keep it in the cache.
  streaming,  ///< It is not: write past the cache, which saves reading each line first.
};

/// Copies and converts the elements that `axes`, of which there is at least one, describe.
void copy_elements(std::span<const Axis> axes, const Conversion& conversion,
                   const std::byte* source, std::byte* target, Stores stores);

}  // namespace shardwright
