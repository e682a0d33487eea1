#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwright::bench {

/// Lays the first `size` bytes of each row end to end, past the cache. `size` and `target` are
/// multiples of 64.
void stream_rows(const std::byte* source, std::int64_t stride, std::int64_t rows, std::int64_t size,
                 std::byte* target);

}  // namespace shardwright::bench
