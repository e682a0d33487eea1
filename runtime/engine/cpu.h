#pragma once

// Hot loops are compiled twice on x86, so that one build runs anywhere and uses AVX2 where it can.
#if defined(__x86_64__)
#include <immintrin.h>
#define SHARDWRIGHT_AVX2 __attribute__((target("avx2,f16c")))
#else
#define SHARDWRIGHT_AVX2
#endif

namespace shardwright {

inline bool has_avx2() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2");  // Every such processor has F16C too.
#else
  return false;
#endif
}

}  // namespace shardwright
