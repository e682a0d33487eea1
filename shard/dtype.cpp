#include <algorithm>
#include <array>

#include "shard/dtype_traits.h"

namespace shardwright {
namespace {

enum class Family { boolean, unsigned_integer, signed_integer, floating, complex, opaque };

struct Traits {
  std::string_view name;
  int size;
  Family family;
  int digits = 0;        // Significant binary digits.
  int max_exponent = 0;  // Every finite value is below 2^max_exponent.
};

// In the order of the enumeration.
constexpr std::array<Traits, 29> kTraits{{
    {"bool", 1, Family::boolean, 1, 1},
    {"uint8", 1, Family::unsigned_integer, 8, 8},
    {"int8", 1, Family::signed_integer, 7, 8},
    {"uint16", 2, Family::unsigned_integer, 16, 16},
    {"int16", 2, Family::signed_integer, 15, 16},
    {"uint32", 4, Family::unsigned_integer, 32, 32},
    {"int32", 4, Family::signed_integer, 31, 32},
    {"uint64", 8, Family::unsigned_integer, 64, 64},
    {"int64", 8, Family::signed_integer, 63, 64},
    {"float16", 2, Family::floating, 11, 16},
    {"bfloat16", 2, Family::floating, 8, 128},
    {"float32", 4, Family::floating, 24, 128},
    {"float64", 8, Family::floating, 53, 1024},
    {"complex32", 4, Family::complex},
    {"complex64", 8, Family::complex},
    {"complex128", 16, Family::complex},
    {"float8_e4m3fn", 1, Family::floating, 4, 9},
    {"float8_e4m3fnuz", 1, Family::floating, 4, 8},
    {"float8_e5m2", 1, Family::floating, 3, 16},
    {"float8_e5m2fnuz", 1, Family::floating, 3, 16},
    {"float8_e8m0fnu", 1, Family::floating, 1, 128},
    {"float4_e2m1fn_x2", 1, Family::opaque},
    {"bcomplex32", 4, Family::complex},
    {"bits8", 1, Family::opaque},
    {"bits16", 2, Family::opaque},
    {"bits1x8", 1, Family::opaque},
    {"bits2x4", 1, Family::opaque},
    {"bits4x2", 1, Family::opaque},
    {"float8_e5m3fnu", 1, Family::floating, 4, 17},
}};

const Traits& traits(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)); }

}  // namespace

std::int64_t size_of(DType dtype) { return traits(dtype).size; }
std::string_view to_string(DType dtype) { return traits(dtype).name; }
bool is_floating_point(DType dtype) { return traits(dtype).family == Family::floating; }
bool is_complex(DType dtype) { return traits(dtype).family == Family::complex; }

std::optional<DType> parse_dtype(std::string_view name) {
  const auto* found = std::find_if(kTraits.begin(), kTraits.end(),
                                   [&](const Traits& entry) { return entry.name == name; });
  return dtype_from_code(found - kTraits.begin());
}

std::optional<DType> dtype_from_code(std::uint64_t code) {
  if (code >= kTraits.size()) return std::nullopt;
  return static_cast<DType>(code);
}

DType component_of(DType dtype) {
  switch (dtype) {
    case DType::complex32:
      return DType::float16;
    case DType::bcomplex32:
      return DType::bfloat16;
    case DType::complex64:
      return DType::float32;
    case DType::complex128:
      return DType::float64;
    default:
      return dtype;
  }
}

bool can_cast(DType from, DType to) {
  if (from == to) return true;
  if (traits(from).family == Family::opaque || traits(to).family == Family::opaque) return false;
  return is_complex(from) == is_complex(to);
}

bool cast_is_exact(DType from, DType to) {
  if (from == to) return true;
  if (!can_cast(from, to)) return false;
  const Traits& source = traits(component_of(from));
  const Traits& target = traits(component_of(to));
  if (target.family == Family::floating) {
    // Each float8 type lacks a zero, an infinity or a range that the other types have.
    return target.size > 1 && source.digits <= target.digits &&
           source.max_exponent <= target.max_exponent;
  }
  if (source.family == Family::floating) return false;
  if (source.family == Family::signed_integer && target.family != Family::signed_integer) {
    return false;
  }
  return source.digits <= target.digits;
}

bool has_infinities(DType dtype) {
  return dtype == DType::float8_e5m2 ||
         (is_floating_point(component_of(dtype)) && size_of(dtype) > 1);
}

bool cast_is_implicit(DType from, DType to) {
  return cast_is_exact(from, to) || (can_cast(from, to) && is_floating_point(component_of(from)) &&
                                     is_floating_point(component_of(to)));
}

}  // namespace shardwright
