#include "runtime/device/host/transpose.h"

#include <cstring>

#include "runtime/device/host/cpu.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

#if defined(__x86_64__)
template <int Size>
void interleave(__m128i a, __m128i b, __m128i& low, __m128i& high) {
  if constexpr (Size == 1) low = _mm_unpacklo_epi8(a, b), high = _mm_unpackhi_epi8(a, b);
  if constexpr (Size == 2) low = _mm_unpacklo_epi16(a, b), high = _mm_unpackhi_epi16(a, b);
  if constexpr (Size == 4) low = _mm_unpacklo_epi32(a, b), high = _mm_unpackhi_epi32(a, b);
  if constexpr (Size == 8) low = _mm_unpacklo_epi64(a, b), high = _mm_unpackhi_epi64(a, b);
}

// Interleaving the two halves of N rows, log2(N) times, transposes them.
template <int Size>
void transpose_square(const std::byte* source, std::int64_t row_stride, std::byte* out) {
  constexpr std::int64_t kSide = 16 / Size;
  // NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the type's alignment.
  __m128i rows[kSide];
  __m128i next[kSide];
  // NOLINTEND(modernize-avoid-c-arrays)
#pragma GCC unroll 16
  for (std::int64_t i = 0; i < kSide; ++i) std::memcpy(&rows[i], source + i * row_stride, 16);
#pragma GCC unroll 4
  for (std::int64_t round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < kSide / 2; ++i)
      interleave<Size>(rows[i], rows[i + kSide / 2], next[2 * i], next[2 * i + 1]);
#pragma GCC unroll 16
    for (std::int64_t i = 0; i < kSide; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (std::int64_t i = 0; i < kSide; ++i) std::memcpy(out + i * kTileColumnBytes, &rows[i], 16);
}

// Returns how many rows it did.
template <int Size>
std::int64_t transpose_full_rows(const std::byte* source, std::int64_t row_stride,
                                 std::int64_t rows, std::byte* out) {
  constexpr std::int64_t kSide = 16 / Size;
  for (std::int64_t row = 0; row + kSide <= rows; row += kSide) {
    for (std::int64_t i = row; i < row + kSide; ++i)  // Where the next tile starts.
      __builtin_prefetch(source + i * row_stride + kTileRowBytes, 0, 2);
    for (std::int64_t column = 0; column < kTileRowBytes / Size; column += kSide) {
      transpose_square<Size>(source + row * row_stride + column * Size, row_stride,
                             out + column * kTileColumnBytes + row * Size);
    }
  }
  return rows - rows % kSide;
}
#endif

}  // namespace

const Axis* find_transposed_axis(std::span<const Axis> axes, const Conversion& conversion) {
  constexpr std::int64_t kLeastSide = 4;
  const Axis& inner = axes.back();
  const std::int64_t result = size_of(conversion.result());
  if (inner.target_stride == result || inner.source_stride != size_of(conversion.stored()) ||
      inner.extent < kLeastSide)
    return nullptr;
  for (const Axis& axis : axes) {
    if (axis.target_stride == result && axis.extent >= kLeastSide) return &axis;
  }
  return nullptr;
}

void transpose_tile(const std::byte* source, std::int64_t row_stride, std::int64_t rows,
                    std::int64_t columns, std::int64_t element, std::byte* out) {
  std::int64_t done = 0;
#if defined(__x86_64__)
  if (columns * element == kTileRowBytes) {
    if (element == 1) done = transpose_full_rows<1>(source, row_stride, rows, out);
    if (element == 2) done = transpose_full_rows<2>(source, row_stride, rows, out);
    if (element == 4) done = transpose_full_rows<4>(source, row_stride, rows, out);
    if (element == 8) done = transpose_full_rows<8>(source, row_stride, rows, out);
  }
#endif
  for (; done < rows; ++done) {
    copy_strided({columns, element, kTileColumnBytes}, element, source + done * row_stride,
                 out + done * element);
  }
}

}  // namespace shardwright
