#pragma once

#include <limits>
#include <type_traits>

#include <shardwright/dtype.h>
#include <shardwright/error.h>

#include "runtime/device/host/small_floats.h"

namespace shardwright {

// The cast of one element, as PyTorch does it on the CPU.

// Any non-zero byte of a file is true; a C++ bool may only hold 0 or 1.
struct Boolean {
  std::uint8_t bits;
};

template <class T>
using Widened = std::conditional_t<
    std::is_same_v<T, double> || std::is_same_v<T, std::uint64_t>, T,
    std::conditional_t<std::is_integral_v<T> || std::is_same_v<T, Boolean>, std::int64_t, float>>;

// Out of range, C++ leaves the result undefined; this gives what PyTorch gives on x86.
template <class To, class From>
SHARDWRIGHT_HOST_DEVICE To truncate(From value) {
  if constexpr (std::is_same_v<To, std::uint64_t>) {
    if (value >= From{0x1p63} && value < From{0x1p64}) return static_cast<To>(value);
  }
  using Via =
      std::conditional_t<std::is_signed_v<To> && sizeof(To) <= 4, std::int32_t, std::int64_t>;
  constexpr Via kLeast = std::numeric_limits<Via>::min();
  const bool fits = value >= static_cast<From>(kLeast) && value < -static_cast<From>(kLeast);
  return static_cast<To>(fits ? static_cast<Via>(value) : kLeast);
}

// As in PyTorch, integers are rounded twice on their way to a small float, and doubles once: the
// float between has its last bit set if it is inexact, so that it cannot pass for a tie.
template <class From>
SHARDWRIGHT_HOST_DEVICE float narrow_to_float(From value) {
  const auto nearest = static_cast<float>(value);
  if constexpr (std::is_same_v<From, double>) {
    if (nearest < value || nearest > value) {
      const bool has_grown = (nearest > value) == (value > 0);
      return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - (has_grown ? 1 : 0)) |
                                  1);
    }
  }
  return nearest;
}

template <class To, class From>
SHARDWRIGHT_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<From, Boolean>) {
    return value.bits != 0;
  } else if constexpr (std::is_class_v<From>) {
    return value.to_float();
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return {value != 0};
  } else if constexpr (std::is_class_v<To>) {
    return To::from(narrow_to_float(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return truncate<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <class Visit>
SHARDWRIGHT_HOST_DEVICE auto with_type(DType dtype, const Visit& visit) {
  // clang-format off
  switch (dtype) {
    case DType::boolean: return visit(Boolean{});
    case DType::uint8: return visit(std::uint8_t{});
    case DType::int8: return visit(std::int8_t{});
    case DType::uint16: return visit(std::uint16_t{});
    case DType::int16: return visit(std::int16_t{});
    case DType::uint32: return visit(std::uint32_t{});
    case DType::int32: return visit(std::int32_t{});
    case DType::uint64: return visit(std::uint64_t{});
    case DType::int64: return visit(std::int64_t{});
    case DType::float16: return visit(Float16{});
    case DType::bfloat16: return visit(BFloat16{});
    case DType::float32: return visit(float{});
    case DType::float64: return visit(double{});
    case DType::float8_e4m3fn: return visit(Float8E4M3Fn{});
    case DType::float8_e4m3fnuz: return visit(Float8E4M3Fnuz{});
    case DType::float8_e5m2: return visit(Float8E5M2{});
    case DType::float8_e5m2fnuz: return visit(Float8E5M2Fnuz{});
    case DType::float8_e8m0fnu: return visit(Float8E8M0{});
    case DType::float8_e5m3fnu: return visit(Float8E5M3Fnu{});
    default: break;
  }
    // clang-format on
#ifdef __CUDA_ARCH__
  __trap();
  return visit(Boolean{});
#else
  throw UsageError("packed and raw-bit dtypes cannot be cast");
#endif
}

}  // namespace shardwright
