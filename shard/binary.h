#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include <shardwright/box.h>

namespace shardwright {

static_assert(std::endian::native == std::endian::little, "payload is moved as little-endian");

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}
inline std::span<std::byte> writable_bytes_of(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

/// The bytes of one value. A pointer's are its address, which serves as an identity.
template <class T>
std::string_view object_bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), std::span(&value, 1).size_bytes()};
}

/// Builds the compact encoding of native indexes and of messages between ranks.
class BinaryWriter {
 public:
  /// Unsigned LEB128.
  void number(std::uint64_t value);
  /// Zigzag, then LEB128.
  void integer(std::int64_t value);
  /// A number for the length, then the bytes.
  void text(std::string_view value);
  /// A number for the dimensions, then a number for each size.
  void shape(const Shape& value);
  /// The little-endian bytes of T.
  template <class T>
  void fixed(const T& value) {
    bytes_.append(object_bytes(value));
  }

  const std::string& bytes() const { return bytes_; }
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// A message that is just the bytes of one value.
template <class T>
std::string encode_fixed(const T& value) {
  return std::string(object_bytes(value));
}

/// A few bytes by which ranks can tell whether they have the same. Never for a file.
inline std::string digest_of(std::string_view bytes) {
  return encode_fixed(std::hash<std::string_view>()(bytes));
}

/// Reads what BinaryWriter wrote, from bytes that outlive it and may be hostile: any fault is a
/// FormatError that starts with `origin`.
class BinaryReader {
 public:
  explicit BinaryReader(std::string_view bytes, std::string origin = "a message between ranks")
      : rest_(bytes), origin_(std::move(origin)) {}

  std::uint64_t number();
  /// A number less than `limit`.
  std::size_t index(std::size_t limit);
  /// A number of items that follow, each at least one byte long.
  std::size_t count() { return index(rest_.size()); }
  std::int64_t integer();
  std::string_view text();
  Shape shape();
  template <class T>
  T fixed() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  bool done() const { return rest_.empty(); }
  [[noreturn]] void corrupt(std::string_view cause) const;

 private:
  std::string_view take(std::size_t size);

  std::string_view rest_;
  std::string origin_;
};

}  // namespace shardwright
