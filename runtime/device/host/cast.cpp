#include "runtime/device/host/cast.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/device/host/cast_range.h"
#include "runtime/device/host/cpu.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// A cast is at most two loops: widening to float, double or a 64-bit integer, which loses nothing,
// and going from there to the target. A loop returns whether some value may have overflowed, and
// only then are the values looked at one by one.
using Loop = bool (*)(const std::byte*, std::byte*, std::int64_t);

template <class From, class To>
[[gnu::always_inline]] inline bool convert_each(const std::byte* __restrict source,
                                                std::byte* __restrict target, std::int64_t count) {
  std::int32_t suspects = 0;  // A mask, as vector comparisons give; a bool would not vectorise.
  for (std::int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, source + i * sizeof(From), sizeof(From));
    const To result = convert<To>(value);
    std::memcpy(target + i * sizeof(To), &result, sizeof(To));
    if constexpr (std::is_same_v<From, Widened<From>>) suspects |= may_overflow<To>(value) ? -1 : 0;
  }
  return suspects != 0;
}

template <class From, class To>
bool portable_loop(const std::byte* source, std::byte* target, std::int64_t count) {
  return convert_each<From, To>(source, target, count);
}

#if defined(__x86_64__)
// Eight floats rounded to bfloat16, each in the low half of its lane. A NaN comes out wrong.
SHARDWRIGHT_AVX2 inline __m256i round_to_bfloat16(__m256i floats) {
  const __m256i is_odd = _mm256_and_si256(_mm256_srli_epi32(floats, 16), _mm256_set1_epi32(1));
  const __m256i half = _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7fff));
  return _mm256_srli_epi32(_mm256_add_epi32(floats, half), 16);
}

// With its bits moved into those of a float16, such a value is 256 times too small.
SHARDWRIGHT_AVX2 inline void widen_sixteen_e4m3(const std::byte* source, float* target) {
  const __m256i codes =
      _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
  const __m256i moved = _mm256_slli_epi16(codes, 7);
  const __m256i size = _mm256_set1_epi16(0x3f80);
  const __m256i is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(moved, size), size);
  // The sign has been doubled. A NaN's bits become those of the usual quiet one.
  const __m256i halves = _mm256_xor_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), moved),
                                          _mm256_and_si256(is_nan, _mm256_set1_epi16(0x4180)));
  const __m256 factor = _mm256_set1_ps(256);
  _mm256_storeu_ps(target, _mm256_mul_ps(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), factor));
  _mm256_storeu_ps(target + 8,
                   _mm256_mul_ps(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), factor));
}

// The commonest cast of all, for a multiple of 16 floats. It returns false if one is a NaN or above
// the largest bfloat16, and the results are then of no use. Leaving those to the general loop lets
// one running maximum stand for both tests.
SHARDWRIGHT_AVX2 bool ordinary_to_bfloat16(const std::byte* source, std::byte* target,
                                           std::int64_t count) {
  const __m256i size_bits = _mm256_set1_epi32(0x7fffffff);
  const __m256i limit = _mm256_castps_si256(_mm256_set1_ps(FloatRange<BFloat16>::largest()));
  __m256i largest = limit;
  for (; count > 0; count -= 16, source += 16 * sizeof(float), target += 16 * sizeof(BFloat16)) {
    prefetch_next_step(source);
    const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
    const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source) + 1);
    largest = _mm256_max_epi32(largest, _mm256_max_epi32(_mm256_and_si256(low, size_bits),
                                                         _mm256_and_si256(high, size_bits)));
    // Packing interleaves the two inputs by quarters, which the permutation undoes.
    const __m256i packed = _mm256_packus_epi32(round_to_bfloat16(low), round_to_bfloat16(high));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), _mm256_permute4x64_epi64(packed, 0xd8));
  }
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, limit)) == 0;
}
#endif

template <class From, class To>
SHARDWRIGHT_AVX2 bool avx2_loop(const std::byte* source, std::byte* target, std::int64_t count) {
  bool is_suspect = false;
#if defined(__x86_64__)
  if constexpr (std::is_same_v<To, BFloat16>) {
    if (const std::int64_t most = count / 16 * 16; ordinary_to_bfloat16(source, target, most)) {
      source += most * sizeof(From);
      target += most * sizeof(To);
      count -= most;
    }
  }
  if constexpr (std::is_same_v<From, Float8E4M3Fn>) {
    for (; count >= 16; count -= 16, source += 16, target += 16 * sizeof(To))
      widen_sixteen_e4m3(source, reinterpret_cast<float*>(target));
  }
  if constexpr (std::is_same_v<From, Float16> || std::is_same_v<To, Float16>) {
    __m256 largest = _mm256_setzero_ps();
    for (; count >= 8; count -= 8, source += 8 * sizeof(From), target += 8 * sizeof(To)) {
      if constexpr (std::is_same_v<From, Float16>) {
        const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
        _mm256_storeu_ps(reinterpret_cast<float*>(target), _mm256_cvtph_ps(halves));
      } else {
        const __m256 floats = _mm256_loadu_ps(reinterpret_cast<const float*>(source));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                         _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
        // Given a NaN, the instruction returns its second operand, so the maximum is not lost.
        largest = _mm256_max_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0F), floats), largest);
      }
    }
    const __m256 limit = _mm256_set1_ps(FloatRange<Float16>::largest());
    is_suspect = _mm256_movemask_ps(_mm256_cmp_ps(largest, limit, _CMP_GT_OQ)) != 0;
  }
#endif
  constexpr std::int64_t kLines = 4;
  constexpr std::int64_t kCount = kLines * 64 / sizeof(From);
  for (; count >= kCount;
       count -= kCount, source += kCount * sizeof(From), target += kCount * sizeof(To)) {
    for (std::int64_t line = 0; line < kLines; ++line) prefetch_next_step(source + line * 64);
    is_suspect |= convert_each<From, To>(source, target, kCount);
  }
  return convert_each<From, To>(source, target, count) || is_suspect;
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

// Goes over values that a loop has cast, and saturates or refuses those that lost too much.
template <class Wide, class To>
void enforce(CastLoss loss, DType to, const std::byte* source, std::byte* target,
             std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    Wide value;
    std::memcpy(&value, source + i * sizeof(Wide), sizeof(Wide));
    if (overflows<To>(value)) {
      if (loss != CastLoss::saturation) throw CastRefusal{fmt::to_string(value), to, true};
      const To result = saturated<To>(value);
      std::memcpy(target + i * sizeof(To), &result, sizeof(To));
    } else if (loss == CastLoss::none) {
      const long double result = convert<Widened<To>>(convert<To>(value));
      if (result != static_cast<long double>(value) && !std::isnan(result))
        throw CastRefusal{fmt::to_string(value), to, false};
    }
  }
}

// The second half of a cast, from a wide type to the target.
struct Narrowing {
  Loop loop;
  decltype(&enforce<float, float>) check;
};

template <class Wide>
Narrowing narrowing_to(DType to) {
  return with_type(to, []<class To>(To) {
    return Narrowing{loop_for<Wide, To>(), enforce<Wide, To>};
  });
}

}  // namespace

void CastRefusal::raise_for(std::string_view tensor) const {
  std::string_view option;
  if (is_out_of_range)
    option =
        has_infinities(to) ? ", overflow: saturate}` (or `infinity`)" : ", overflow: saturate}`";
  fail<MismatchError>(
      "tensor {0} has the value {1}, which {2} cannot hold. Give it a wider dtype, or accept the "
      "loss with the policy rule `cast: {{match: {0}, to: {2}{3}",
      quote(tensor), value, to_string(to), option.empty() ? "}`" : option);
}

void cast_elements(DType from, const std::byte* source, DType to, std::byte* target,
                   std::int64_t count, CastLoss loss) try {
  if (is_complex(from)) {
    return cast_elements(component_of(from), source, component_of(to), target, 2 * count, loss);
  }
  const auto [widen, narrowing] = with_type(from, [to]<class From>(From) {
    return std::pair(loop_for<From, Widened<From>>(), narrowing_to<Widened<From>>(to));
  });
  if (narrowing.loop == nullptr) {
    widen(source, target, count);
    return;
  }
  const auto narrow = [&, &narrowing = narrowing](const std::byte* wide, std::byte* results,
                                                  std::int64_t batch) {
    const bool is_suspect = narrowing.loop(wide, results, batch);
    if (loss == CastLoss::none || (is_suspect && loss != CastLoss::overflow))
      narrowing.check(loss, to, wide, results, batch);
  };
  if (widen == nullptr) return narrow(source, target, count);
  constexpr std::int64_t kBatch = 1024;
  alignas(64) std::array<std::byte, kBatch * sizeof(double)> wide;
  const std::int64_t from_size = size_of(from);
  const std::int64_t to_size = size_of(to);
  for (std::int64_t done = 0; done < count; done += kBatch) {
    const std::int64_t batch = std::min(kBatch, count - done);
    widen(source + done * from_size, wide.data(), batch);
    narrow(wide.data(), target + done * to_size, batch);
  }
} catch (CastRefusal& refusal) {
  refusal.to = to;  // A complex dtype, and not that of its parts.
  throw;
}

}  // namespace shardwright
