// Turns C++ values into messages between ranks, and back. The encoding may change with any build,
// so nothing that is stored may use it.
//
// These types need no code: bool, integers, enums, floating point, std::string, std::optional,
// std::pair, std::tuple, std::array, containers such as std::vector, std::set and std::map, and
// aggregates of up to 10 such members without a base class (Shape and Box among them). Any other
// type takes part in one of three ways:
//
//   auto fields() { return std::tie(a_, b_); }     // It lists the members that travel.
//
//   void encode(BinaryWriter& out) const;          // It encodes itself.
//   static T decode(BinaryReader& in);
//
//   template <> struct Codec<T> { ... };           // Its header cannot be changed.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "shard/binary.h"

namespace shardwright {

template <class T>
struct Codec;

/// Appends a value to a longer message.
template <class T>
void encode(BinaryWriter& out, const T& value) {
  Codec<T>::encode(out, value);
}

/// Takes the next value from a longer message.
template <class T>
T decode(BinaryReader& in) {
  return Codec<T>::decode(in);
}

template <class T>
std::string encode(const T& value) {
  BinaryWriter out;
  encode(out, value);
  return out.take();
}

/// Throws FormatError unless `bytes` hold exactly one T.
template <class T>
T decode(std::string_view bytes) {
  BinaryReader in(bytes);
  T value = decode<T>(in);
  if (!in.done()) in.corrupt("the data goes on after its end");
  return value;
}

namespace codec_detail {

template <class T>
concept EncodesItself = requires(const T& value, BinaryWriter& out, BinaryReader& in) {
  value.encode(out);
  T::decode(in);
};
template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <class T>
concept TupleLike = requires {
  std::tuple_size<T>::value;
};
template <class T>
concept Container = requires(T& items) {
  items.insert(items.end(), std::move(*items.begin()));
};

struct AnyMember {
  template <class T>
  operator T() const;
};

// An aggregate has as many members as the longest list of initialisers that it accepts.
template <class T, class... Members>
constexpr std::size_t count_members() {
  if constexpr (requires { T{Members{}..., AnyMember{}}; }) {
    return count_members<T, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

// A tuple of references to the members of a struct.
template <class T>
auto members_of(T& value) {
#define SHARDWRIGHT_MEMBERS(count, ...)             \
  else if constexpr (count_members<T>() == count) { \
    auto& [__VA_ARGS__] = value;                    \
    return std::tie(__VA_ARGS__);                   \
  }
  // clang-format off
  if constexpr (requires { value.fields(); }) return value.fields();
  else if constexpr (std::is_empty_v<T>) return std::tie();
  SHARDWRIGHT_MEMBERS(1, a)
  SHARDWRIGHT_MEMBERS(2, a, b)
  SHARDWRIGHT_MEMBERS(3, a, b, c)
  SHARDWRIGHT_MEMBERS(4, a, b, c, d)
  SHARDWRIGHT_MEMBERS(5, a, b, c, d, e)
  SHARDWRIGHT_MEMBERS(6, a, b, c, d, e, f)
  SHARDWRIGHT_MEMBERS(7, a, b, c, d, e, f, g)
  SHARDWRIGHT_MEMBERS(8, a, b, c, d, e, f, g, h)
  SHARDWRIGHT_MEMBERS(9, a, b, c, d, e, f, g, h, i)
  SHARDWRIGHT_MEMBERS(10, a, b, c, d, e, f, g, h, i, j)
  else static_assert(sizeof(T) == 0, "this type needs fields(), or an encoding of its own");
  // clang-format on
#undef SHARDWRIGHT_MEMBERS
}

template <class T>
concept Struct = std::is_aggregate_v<T> || requires(T& value) {
  value.fields();
};

}  // namespace codec_detail

template <class T>
struct Codec {
  static void encode(BinaryWriter& out, const T& value) {
    using namespace codec_detail;
    if constexpr (EncodesItself<T>) {
      value.encode(out);
    } else if constexpr (std::is_floating_point_v<T>) {
      out.fixed(value);
    } else if constexpr (std::is_unsigned_v<T>) {
      out.number(value);
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      out.integer(static_cast<std::int64_t>(value));
    } else if constexpr (std::is_same_v<T, std::string>) {
      out.text(value);
    } else if constexpr (Optional<T>) {
      out.number(value.has_value());
      if (value) shardwright::encode(out, *value);
    } else if constexpr (TupleLike<T>) {
      std::apply([&](const auto&... items) { (shardwright::encode(out, items), ...); }, value);
    } else if constexpr (Container<T>) {
      out.number(value.size());
      for (const auto& item : value) shardwright::encode(out, item);
    } else {
      static_assert(Struct<T>, "this type needs fields(), or an encoding of its own");
      // The cast lets one fields() serve both directions. Nothing is changed through it.
      shardwright::encode(out, members_of(const_cast<T&>(value)));
    }
  }

  static T decode(BinaryReader& in) {
    using namespace codec_detail;
    if constexpr (EncodesItself<T>) {
      return T::decode(in);
    } else if constexpr (std::is_floating_point_v<T>) {
      return in.fixed<T>();
    } else if constexpr (std::is_unsigned_v<T>) {
      return narrow(in, in.number());
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      return narrow(in, in.integer());
    } else if constexpr (std::is_same_v<T, std::string>) {
      return T(in.text());
    } else if constexpr (Optional<T>) {
      return in.index(2) == 0 ? T() : T(std::in_place, next<typename T::value_type>(in));
    } else if constexpr (TupleLike<T>) {
      return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
        return T{next<std::tuple_element_t<kIndex, T>>(in)...};  // Braces keep the order.
      }
      (std::make_index_sequence<std::tuple_size_v<T>>());
    } else if constexpr (Container<T>) {
      T items;
      for (std::size_t left = in.count(); left > 0; --left)
        items.insert(items.end(), next<typename T::value_type>(in));
      return items;
    } else {
      T value{};
      std::apply([&]<class... M>(M&... members) { ((members = next<M>(in)), ...); },
                 members_of(value));
      return value;
    }
  }

 private:
  template <class Item>
  static auto next(BinaryReader& in) {
    return shardwright::decode<std::remove_const_t<Item>>(in);
  }

  template <class Wide>
  static T narrow(const BinaryReader& in, Wide wide) {
    const auto value = static_cast<T>(wide);
    if (static_cast<Wide>(value) != wide) in.corrupt("a number is out of range");
    return value;
  }
};

}  // namespace shardwright
