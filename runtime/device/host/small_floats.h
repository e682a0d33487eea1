#pragma once

#include <bit>
#include <cstdint>

// For what GPU kernels share with the host, so that both give the same bits.
#ifdef __CUDACC__
#define SHARDWRIGHT_HOST_DEVICE __host__ __device__
#else
#define SHARDWRIGHT_HOST_DEVICE
#endif

namespace shardwright {

// Floating-point types that C++ lacks, rounding as PyTorch does: to nearest, ties to even. Written
// without branches on the data, so that loops over them vectorise.

inline constexpr std::uint32_t kFloatInfinity = 0x7f800000;
inline constexpr std::uint32_t kFloatNan = 0x7fc00000;

struct BFloat16 {
  std::uint16_t bits;

  SHARDWRIGHT_HOST_DEVICE static BFloat16 from(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = wide + 0x7fff + ((wide >> 16) & 1);
    return {static_cast<std::uint16_t>((value != value ? kFloatNan : rounded) >> 16)};
  }
  SHARDWRIGHT_HOST_DEVICE float to_float() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }
};

/// What a type does with its highest codes and with the sign of zero.
enum class Specials {
  ieee,         ///< Infinities and NaNs.
  finite,       ///< "fn": the highest code is NaN, and what is too large saturates.
  no_sign,      ///< "fnu": the same, and the sign is dropped.
  unique_zero,  ///< "fnuz": the code of negative zero is NaN.
};

template <class Bits, int Mantissa, int Bias, Specials Kind>
struct SmallFloat {
  Bits bits;

  static constexpr int kDropped = 23 - Mantissa;
  static constexpr bool kSaturates = Kind == Specials::finite || Kind == Specials::no_sign;
  // Without a sign bit, the sign's place lies just outside the type.
  static constexpr int kSignShift = 32 - 8 * sizeof(Bits) - (Kind == Specials::no_sign ? 1 : 0);
  static constexpr std::uint32_t kSign = 0x80000000U >> kSignShift;
  static constexpr std::uint32_t kTop = kSign - 1;
  static constexpr std::uint32_t kInfinity = kTop >> Mantissa << Mantissa;
  static constexpr std::uint32_t kNan = Kind == Specials::unique_zero ? kSign : kTop;
  static constexpr std::uint32_t kOverflow = Kind == Specials::ieee ? kInfinity
                                             : kSaturates           ? kTop - 1
                                                                    : kNan;
  static constexpr std::uint32_t kRebias = (127 - Bias) << 23;
  // As x86's own float16 instructions do, so that a NaN's bits do not depend on who converts it.
  static constexpr bool kKeepsNanPayload = sizeof(Bits) == 2;
  // Beside this number, a float's last place is worth one subnormal step.
  static constexpr std::uint32_t kSubnormalBase = (128 - Bias + kDropped) << 23;

  SHARDWRIGHT_HOST_DEVICE static SmallFloat from(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = wide & 0x7fffffff;
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) +
                                     std::bit_cast<float>(kSubnormalBase)) -
        kSubnormalBase;
    const std::uint32_t normal =
        (size - kRebias + (1U << (kDropped - 1)) - 1 + ((size >> kDropped) & 1)) >> kDropped;
    std::uint32_t code = size < kRebias + (1U << 23) ? subnormal : normal;
    code = code > kOverflow ? kOverflow : code;
    const std::uint32_t nan = kKeepsNanPayload ? ((size | kFloatNan) >> kDropped) & kTop : kNan;
    code = size > kFloatInfinity ? nan : code;
    const bool has_sign = Kind != Specials::unique_zero || code != 0;
    return {static_cast<Bits>(code | (has_sign ? (wide >> kSignShift) & kSign : 0))};
  }

  SHARDWRIGHT_HOST_DEVICE float to_float() const {
    const std::uint32_t code = bits & kTop;
    const auto subnormal = std::bit_cast<std::uint32_t>(
        std::bit_cast<float>(kSubnormalBase + code) - std::bit_cast<float>(kSubnormalBase));
    std::uint32_t size = code < (1U << Mantissa) ? subnormal : (code << kDropped) + kRebias;
    if constexpr (Kind == Specials::ieee) {
      const std::uint32_t nan = kFloatNan | (kKeepsNanPayload ? code << kDropped : 0);
      size = code >= kInfinity ? (code == kInfinity ? kFloatInfinity : nan) : size;
    } else {
      size = (kSaturates ? code : bits) == kNan ? kFloatNan : size;
    }
    return std::bit_cast<float>(size | (bits & kSign) << kSignShift);
  }
};

using Float16 = SmallFloat<std::uint16_t, 10, 15, Specials::ieee>;
using Float8E5M2 = SmallFloat<std::uint8_t, 2, 15, Specials::ieee>;
using Float8E4M3Fn = SmallFloat<std::uint8_t, 3, 7, Specials::finite>;
using Float8E5M3Fnu = SmallFloat<std::uint8_t, 3, 15, Specials::no_sign>;
using Float8E4M3Fnuz = SmallFloat<std::uint8_t, 3, 8, Specials::unique_zero>;
using Float8E5M2Fnuz = SmallFloat<std::uint8_t, 2, 16, Specials::unique_zero>;

/// A bare exponent: no sign, no zero, and 255 is NaN.
struct Float8E8M0 {
  std::uint8_t bits;

  SHARDWRIGHT_HOST_DEVICE static Float8E8M0 from(float value) {
    const std::uint32_t size = std::bit_cast<std::uint32_t>(value) & 0x7fffffff;
    // Halves round up. Code 0 is 2^-127, a subnormal float, so its half-way point lies elsewhere.
    const std::uint32_t code = size < 0x600000 ? 0 : (size + 0x400000) >> 23;
    return {static_cast<std::uint8_t>(code > 255 ? 255 : code)};
  }
  SHARDWRIGHT_HOST_DEVICE float to_float() const {
    const std::uint32_t size = bits == 0 ? 0x400000 : static_cast<std::uint32_t>(bits) << 23;
    return std::bit_cast<float>(bits == 255 ? std::uint32_t{kFloatNan} : size);
  }
};

}  // namespace shardwright
