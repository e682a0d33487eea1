#include "runtime/engine/cast.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/engine/cpu.h"
#include "runtime/engine/scalar_cast.h"
#include "shard/dtype_traits.h"

namespace shardwright {
namespace {

// A cast is at most two loops: widening to float, double or a 64-bit integer, which loses nothing,
// and going from there to the target.
using Loop = void (*)(const std::byte*, std::byte*, std::int64_t);

template <class From, class To>
[[gnu::always_inline]] inline void convert_each(const std::byte* __restrict source,
                                                std::byte* __restrict target, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, source + i * sizeof(From), sizeof(From));
    const To result = convert<To>(value);
    std::memcpy(target + i * sizeof(To), &result, sizeof(To));
  }
}

template <class From, class To>
void portable_loop(const std::byte* source, std::byte* target, std::int64_t count) {
  convert_each<From, To>(source, target, count);
}

template <class From, class To>
SHARDWRIGHT_AVX2 void avx2_loop(const std::byte* source, std::byte* target, std::int64_t count) {
#if defined(__x86_64__)
  if constexpr (std::is_same_v<From, Float16> || std::is_same_v<To, Float16>) {
    for (; count >= 8; count -= 8, source += 8 * sizeof(From), target += 8 * sizeof(To)) {
      if constexpr (std::is_same_v<From, Float16>) {
        const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
        _mm256_storeu_ps(reinterpret_cast<float*>(target), _mm256_cvtph_ps(halves));
      } else {
        const __m256 floats = _mm256_loadu_ps(reinterpret_cast<const float*>(source));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                         _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
      }
    }
  }
#endif
  constexpr std::int64_t kLines = 4;
  constexpr std::int64_t kCount = kLines * 64 / sizeof(From);
  for (; count >= kCount;
       count -= kCount, source += kCount * sizeof(From), target += kCount * sizeof(To)) {
    for (std::int64_t line = 0; line < kLines; ++line) prefetch_next_step(source + line * 64);
    convert_each<From, To>(source, target, kCount);
  }
  convert_each<From, To>(source, target, count);
}

template <class From, class To>
Loop loop_for() {
  if constexpr (std::is_same_v<From, To>) {
    return nullptr;
  } else if constexpr (std::is_same_v<From, float> || std::is_same_v<To, float>) {
    return has_avx2() ? avx2_loop<From, To> : portable_loop<From, To>;
  } else {
    return portable_loop<From, To>;
  }
}

template <class Wide>
Loop loop_from_wide(DType to) {
  return with_type(to, []<class To>(To) { return loop_for<Wide, To>(); });
}

}  // namespace

void cast_elements(DType from, const std::byte* source, DType to, std::byte* target,
                   std::int64_t count) {
  if (is_complex(from)) {
    return cast_elements(component_of(from), source, component_of(to), target, 2 * count);
  }
  const auto [widen, finish] = with_type(from, [to]<class From>(From) {
    return std::pair(loop_for<From, Widened<From>>(), loop_from_wide<Widened<From>>(to));
  });
  if (widen == nullptr || finish == nullptr) {
    return (widen != nullptr ? widen : finish)(source, target, count);
  }
  constexpr std::int64_t kBatch = 1024;
  alignas(64) std::array<std::byte, kBatch * sizeof(double)> wide;
  const std::int64_t from_size = size_of(from);
  const std::int64_t to_size = size_of(to);
  for (std::int64_t done = 0; done < count; done += kBatch) {
    const std::int64_t batch = std::min(kBatch, count - done);
    widen(source + done * from_size, wide.data(), batch);
    finish(wide.data(), target + done * to_size, batch);
  }
}

}  // namespace shardwright
