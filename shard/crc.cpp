#include "shard/crc.h"

#include <isa-l/crc.h>
#include <zlib.h>

#include <array>
#include <bit>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// A sum is a polynomial over GF(2), modulo the CRC's own. Its top bit stands for x^0. Appending a
// zero bit to a message multiplies the remainder by x.
namespace shardwright {
namespace {

constexpr std::uint32_t kOne = 1U << 31;

constexpr std::uint32_t times_x(std::uint32_t sum) {
  return sum >> 1 ^ ((sum & 1) != 0 ? 0xedb88320 : 0);
}

std::uint32_t crc_by_isal(std::span<const std::byte> bytes, std::uint32_t before) {
  return crc32_gzip_refl(before, reinterpret_cast<const unsigned char*>(bytes.data()),
                         bytes.size());
}

#if defined(__x86_64__)

constexpr std::size_t kFoldedBytes = 128;

// In the form that the carry-less multiplication wants.
constexpr std::int64_t power_of_x(std::size_t exponent) {
  std::uint32_t power = kOne;
  for (; exponent > 0; --exponent) power = times_x(power);
  return std::int64_t{power} << 1;
}

// ISA-L multiplies 512 bits at once where it can, and otherwise 128. Processors in between, such
// as AMD's Zen 3, are twice as fast with 256.
bool prefers_256_bits() {
  return __builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2") &&
         !__builtin_cpu_supports("avx512f");
}

// Folds the message onto its last kFoldedBytes, which leaves its sum as it was.
__attribute__((target("avx2,vpclmulqdq"))) std::uint32_t crc_by_folding(
    std::span<const std::byte> bytes, std::uint32_t before) {
  constexpr std::int64_t kForLow = power_of_x(8 * kFoldedBytes + 32);
  constexpr std::int64_t kForHigh = power_of_x(8 * kFoldedBytes - 32);
  const __m256i factors = _mm256_set_epi64x(kForHigh, kForLow, kForHigh, kForLow);
  const auto* next = reinterpret_cast<const __m256i*>(bytes.data());
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a template argument would lose the vector attribute.
  __m256i folded[kFoldedBytes / sizeof(__m256i)];
#pragma GCC unroll 4
  for (__m256i& part : folded) part = _mm256_loadu_si256(next++);
  folded[0] ^= _mm256_set_epi64x(0, 0, 0, ~before);
  for (std::size_t left = bytes.size() / kFoldedBytes - 1; left > 0; --left) {
#pragma GCC unroll 4
    for (__m256i& part : folded) {
      part = _mm256_clmulepi64_epi128(part, factors, 0x00) ^
             _mm256_clmulepi64_epi128(part, factors, 0x11) ^ _mm256_loadu_si256(next++);
    }
  }
  const std::uint32_t sum = crc_by_isal(std::as_bytes(std::span(folded)), ~0U);
  const std::size_t rest = bytes.size() % kFoldedBytes;
  return rest == 0 ? sum : crc_by_isal(bytes.last(rest), sum);
}

#endif

}  // namespace

std::uint32_t crc32_of(std::span<const std::byte> bytes, std::uint32_t before) {
#if defined(__x86_64__)
  if (bytes.size() >= 4 * kFoldedBytes && prefers_256_bits()) return crc_by_folding(bytes, before);
#endif
  return crc_by_isal(bytes, before);
}

std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::int64_t second_size) {
  return static_cast<std::uint32_t>(crc32_combine(first, second, second_size));
}

std::uint32_t block_crc(std::uint64_t salt, std::int64_t file_offset,
                        std::span<const std::byte> block) {
  const std::array<std::uint64_t, 2> place{salt, static_cast<std::uint64_t>(file_offset)};
  return crc32_of(block, crc32_of(std::as_bytes(std::span(place))));
}

std::uint32_t crc32_of_zeros(std::int64_t size) { return ~crc32_join(~0U, 0, size); }

// Appending the zeros between two rows is linear, so it is tabulated for each byte of a sum.
ColumnCrc::ColumnCrc(std::int64_t width, std::int64_t pitch) : width_(width) {
  std::array<std::uint32_t, 32> of_bit{};
  of_bit[31] = crc32_join(kOne, 0, pitch - width);
  for (std::size_t bit = 31; bit-- > 0;) of_bit[bit] = times_x(of_bit[bit + 1]);
  for (std::size_t byte = 0; byte < past_gap_.size(); ++byte) {
    for (unsigned value = 1; value < 256; ++value) {
      past_gap_[byte][value] =
          past_gap_[byte][value & (value - 1)] ^ of_bit[8 * byte + std::countr_zero(value)];
    }
  }
}

void ColumnCrc::add_row(const std::byte* first) {
  std::uint32_t moved = 0;
  for (std::size_t byte = 0; byte < past_gap_.size(); ++byte)
    moved ^= past_gap_[byte][sum_ >> 8 * byte & 0xff];
  sum_ = ~crc32_of({first, static_cast<std::size_t>(width_)}, ~moved);
}

std::uint32_t ColumnCrc::term(std::int64_t rest) const { return crc32_join(sum_, 0, rest); }

}  // namespace shardwright
