#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "formats/common/malformed.h"

namespace shardwright::hdf5 {

inline constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";

/// The bytes in an address and in a length, as the superblock says. At most 8 each.
struct FieldSizes {
  std::size_t address = 8;
  std::size_t length = 8;
};

/// Takes little-endian fields from the front of one of HDF5's structures. Faults are Malformed.
class RawFields {
 public:
  /// What address() gives for an undefined one, and length() for an unlimited one.
  static constexpr std::uint64_t kUndefined = UINT64_MAX;

  /// `what` names the structure in messages. Both it and `bytes` must outlive this object.
  RawFields(std::string_view bytes, FieldSizes sizes, std::string_view what)
      : rest_(bytes), sizes_(sizes), what_(what) {}

  void require(bool is_sound, std::string_view fault) const {
    if (!is_sound) fail<Malformed>("truncated or corrupt HDF5 file: {} {}", what_, fault);
  }
  std::size_t left() const { return rest_.size(); }

  std::string_view take(std::uint64_t size) {
    require(size <= rest_.size(), "reaches past its end");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  /// The next bytes, as a structure of their own.
  RawFields part(std::uint64_t size, std::string_view what) { return {take(size), sizes_, what}; }
  std::uint64_t number(std::size_t size) {
    std::uint64_t value = 0;
    std::memcpy(&value, take(size).data(), size);
    return value;
  }
  std::uint64_t address() { return number_or_undefined(sizes_.address); }
  std::uint64_t length() { return number_or_undefined(sizes_.length); }
  /// Passes over text that ends in a NUL, and over its padding to a multiple of `alignment`.
  void skip_name(std::size_t alignment) {
    const std::size_t end = rest_.find('\0');
    require(end != rest_.npos, "has a name with no end");
    take((end / alignment + 1) * alignment);
  }

 private:
  std::uint64_t number_or_undefined(std::size_t size) {
    const std::uint64_t value = number(size);
    return value == kUndefined >> (64 - 8 * size) ? kUndefined : value;
  }

  std::string_view rest_;
  FieldSizes sizes_;
  std::string_view what_;
};

}  // namespace shardwright::hdf5
