#pragma once

#include <complex>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

namespace shardwright {

/// Element types, named as in PyTorch. Checkpoints store these numbers: only append.
enum class DType : std::uint8_t {
  boolean = 0,
  uint8 = 1,
  int8 = 2,
  uint16 = 3,
  int16 = 4,
  uint32 = 5,
  int32 = 6,
  uint64 = 7,
  int64 = 8,
  float16 = 9,
  bfloat16 = 10,
  float32 = 11,
  float64 = 12,
  complex32 = 13,
  complex64 = 14,
  complex128 = 15,
  float8_e4m3fn = 16,
  float8_e4m3fnuz = 17,
  float8_e5m2 = 18,
  float8_e5m2fnuz = 19,
  float8_e8m0fnu = 20,
  float4_e2m1fn_x2 = 21,  ///< Two values in a byte; shapes count bytes.
  bcomplex32 = 22,
  bits8 = 23,
  bits16 = 24,
  bits1x8 = 25,
  bits2x4 = 26,
  bits4x2 = 27,
  float8_e5m3fnu = 28,
};

/// Bytes in one element.
std::int64_t size_of(DType dtype);
/// PyTorch's name without "torch.", such as "bfloat16" or "bool".
std::string_view to_string(DType dtype);
/// The dtype that to_string() gives this name, if there is one.
std::optional<DType> parse_dtype(std::string_view name);
/// Whether elements are real floating-point numbers. Complex and packed types are not.
bool is_floating_point(DType dtype);
/// Whether elements are complex numbers.
bool is_complex(DType dtype);

/// The dtype whose elements are the C++ type T.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::complex64;
  } else if constexpr (std::is_same_v<T, std::complex<double>>) {
    return DType::complex128;
  } else {
    static_assert(std::is_integral_v<T>, "no dtype has this element type");
    constexpr bool is_signed = std::is_signed_v<T>;
    if (sizeof(T) == 1) return is_signed ? DType::int8 : DType::uint8;
    if (sizeof(T) == 2) return is_signed ? DType::int16 : DType::uint16;
    if (sizeof(T) == 4) return is_signed ? DType::int32 : DType::uint32;
    return is_signed ? DType::int64 : DType::uint64;
  }
}

}  // namespace shardwright
