#pragma once

// runtime/device/host/ has the CPU's inner loops, which every loaded byte passes through. It may
// use shard/. Start with copy_elements(), below: it chooses between a plain copy, a cast (cast.h)
// and a transposition (transpose.h).

#include <functional>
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
/// Throws a CastRefusal for a value that a cast may not change.
void copy_elements(std::span<const Axis> axes, const Conversion& conversion,
                   const std::byte* source, std::byte* target, Caching caching);

/// The same, a few indices of the outermost axis at a time. After each such step it calls
/// `look(first index, count)`, if that is not empty, which finds those bytes in the cache. If the
/// source is small, `distance_to_next` may say how far after it the caller's next one starts.
void copy_in_steps(std::span<const Axis> axes, const Conversion& conversion,
                   const std::byte* source, std::byte* target, Caching caching,
                   const std::function<void(std::int64_t, std::int64_t)>& look,
                   std::int64_t distance_to_next = 0);

}  // namespace shardwright
