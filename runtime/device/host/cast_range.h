#pragma once

#include <cmath>
#include <utility>

#include "runtime/device/host/scalar_cast.h"

namespace shardwright {

// Which values a type can hold. `Wide` is float, double or a 64-bit integer, as in Widened.

/// The finite values of a floating-point type.
template <class T>
struct FloatRange {
  static constexpr bool kHasInfinity = true;
  static constexpr bool kHasSign = true;
  static T largest() { return std::numeric_limits<T>::max(); }
};

template <>
struct FloatRange<BFloat16> {
  static constexpr bool kHasInfinity = true;
  static constexpr bool kHasSign = true;
  static float largest() { return BFloat16{0x7f7f}.to_float(); }
};

template <>
struct FloatRange<Float8E8M0> {
  static constexpr bool kHasInfinity = false;
  static constexpr bool kHasSign = false;
  static float largest() { return Float8E8M0{254}.to_float(); }
};

template <class Bits, int Mantissa, int Bias, Specials Kind>
struct FloatRange<SmallFloat<Bits, Mantissa, Bias, Kind>> {
  static constexpr bool kHasInfinity = Kind == Specials::ieee;
  static constexpr bool kHasSign = Kind != Specials::no_sign;
  static float largest() {
    using Type = SmallFloat<Bits, Mantissa, Bias, Kind>;
    // The code below the first that is an infinity or a NaN.
    return Type{static_cast<Bits>((kHasInfinity ? Type::kInfinity : Type::kNan) - 1)}.to_float();
  }
};

/// A test that is cheap enough for the loop of a cast. It is true wherever overflows() is, and for
/// a few other values, such as infinities.
template <class To, class Wide>
[[gnu::always_inline]] inline bool may_overflow(Wide value) {
  if constexpr (std::is_same_v<To, Boolean>) {
    return false;
  } else if constexpr (std::is_integral_v<To> && std::is_integral_v<Wide>) {
    return !std::in_range<To>(value);
  } else if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    return !(value >= static_cast<Wide>(Limits::min()) && value < static_cast<Wide>(Limits::max()));
  } else {
    const std::common_type_t<Wide, float> number = value;
    return std::abs(number) > FloatRange<To>::largest() ||
           (!FloatRange<To>::kHasSign && number < 0);
  }
}

/// Whether `value`, once rounded, lies outside what `To` can hold.
template <class To, class Wide>
bool overflows(Wide value) {
  if (!may_overflow<To>(value)) return false;
  if constexpr (std::is_same_v<To, Boolean> ||
                (std::is_integral_v<To> && std::is_integral_v<Wide>)) {
    return true;
  } else if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    const double whole = std::trunc(value);
    return !(whole >= static_cast<double>(Limits::min()) &&
             whole < std::ldexp(1.0, Limits::digits));
  } else {
    using Range = FloatRange<To>;
    const std::common_type_t<Wide, float> number = value;
    if (!Range::kHasSign && number < 0) return true;
    if (std::isinf(number)) return !Range::kHasInfinity;
    // A value just above the largest rounds down to it. Half of the value rounds the same way, and
    // does so within the range, where the result can be compared.
    return !(convert<Widened<To>>(convert<To>(std::abs(number) / 2)) <= Range::largest() / 2);
  }
}

/// The end of the range of `To` that is nearest to a value that overflows(). A NaN overflows only
/// integers, and gives 0.
template <class To, class Wide>
To saturated(Wide value) {
  if constexpr (std::is_same_v<To, Boolean>) {
    return convert<To>(value);
  } else if constexpr (std::is_integral_v<To>) {
    if (std::isnan(value)) return 0;
    return value > 0 ? std::numeric_limits<To>::max() : std::numeric_limits<To>::min();
  } else {
    const auto largest = FloatRange<To>::largest();
    return convert<To>(value > 0 ? largest : FloatRange<To>::kHasSign ? -largest : 0);
  }
}

}  // namespace shardwright
