#pragma once

// runtime/device/host/ has the CPU's inner loops, which every loaded byte passes through. It may
// use shard/. Start with copy_elements(), below: it chooses between a plain copy, a cast (cast.h)
// and a transposition (transpose.h).

#include <span>

#include "runtime/device/host/cpu.h"
#include "shard/piece.h"

namespace shardwright {

/// Whether the target is about to be used.
enum class Caching {
  cached,     ///< It is: keep it in the cache.
  streaming,  ///< It is not: write past the cache, which saves reading each line first.
  discarded,  ///< It never will be, so a read may leave it unwritten.
};

/// Copies and converts the elements that `axes`, of which there is at least one, describe.
/// `next_step` is how far ahead in the source the caller will go on. Throws a CastRefusal for a
/// value that a cast may not change.
void copy_elements(std::span<const Axis> axes, const Conversion& conversion,
                   const std::byte* source, std::byte* target, Caching caching,
                   std::int64_t next_step = kCacheStep);

}  // namespace shardwright
