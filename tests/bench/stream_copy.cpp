#include "tests/bench/stream_copy.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace shardwright::bench {

#if defined(__x86_64__)
[[gnu::target("avx2")]]
#endif
void stream_rows(const std::byte* source, std::int64_t stride, std::int64_t rows, std::int64_t size,
                 std::byte* target) {
  for (std::int64_t row = 0; row < rows; ++row, source += stride, target += size) {
#if defined(__x86_64__)
    for (std::int64_t at = 0; at < size; at += 32) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(target + at),
                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + at)));
    }
#else
    std::memcpy(target, source, size);
#endif
  }
}

}  // namespace shardwright::bench
