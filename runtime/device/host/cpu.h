#pragma once

#include <cstddef>
#include <cstdint>

// Hot loops are compiled twice on x86, so that one build runs anywhere and uses AVX2 where it can.
#if defined(__x86_64__)
#include <immintrin.h>
#define SHARDWRIGHT_AVX2 __attribute__((target("avx2,f16c")))
#define SHARDWRIGHT_FMA __attribute__((target("avx2,f16c,fma")))
#define SHARDWRIGHT_AVX512 \
  __attribute__((target("avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#else
#define SHARDWRIGHT_AVX2
#define SHARDWRIGHT_FMA
#define SHARDWRIGHT_AVX512
#endif

namespace shardwright {

/// Bytes are summed and then copied in steps of this size, while they are still in the cache. A
/// step is so short that the memory is kept busy with the next one while the checksum is worked
/// out.
inline constexpr std::int64_t kCacheStep = std::int64_t{2} << 10;

/// For a loop over cached bytes to call for each line. The same line of the next step then comes
/// from memory meanwhile, rather than while the checksum waits. It need not exist.
inline void prefetch_next_step(const std::byte* line, std::int64_t step = kCacheStep) {
  __builtin_prefetch(line + step, 0, 2);
}

inline bool has_avx2() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2");  // Every such processor has F16C too.
#else
  return false;
#endif
}

inline bool has_avx512() {
#if defined(__x86_64__)
  // Every such processor has the other parts of SHARDWRIGHT_AVX512 too.
  return __builtin_cpu_supports("avx512bw");
#else
  return false;
#endif
}

inline bool has_fma() {
#if defined(__x86_64__)
  return has_avx2() && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

}  // namespace shardwright
