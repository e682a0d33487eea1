#include "shard/binary.h"

#include <limits>

#include "shard/fail.h"
#include "shard/limits.h"

namespace shardwright {

void BinaryWriter::number(std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) bytes_ += static_cast<char>(value | 0x80);
  bytes_ += static_cast<char>(value);
}

void BinaryWriter::integer(std::int64_t value) {
  number((static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63));
}

void BinaryWriter::text(std::string_view value) {
  number(value.size());
  bytes_ += value;
}

void BinaryWriter::shape(const Shape& value) {
  number(value.size());
  for (const std::int64_t size : value) number(size);
}

std::uint64_t BinaryReader::number() {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = fixed<std::uint8_t>();
    value |= static_cast<std::uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) return value;
  }
  corrupt("a number is too long");
}

std::size_t BinaryReader::index(std::size_t limit) {
  const std::uint64_t value = number();
  if (value >= limit)
    corrupt(fmt::format("found {} where a number below {} belongs", value, limit));
  return value;
}

std::int64_t BinaryReader::integer() {
  const std::uint64_t value = number();
  return static_cast<std::int64_t>((value >> 1) ^ (0 - (value & 1)));
}

std::string_view BinaryReader::text() { return take(number()); }

Shape BinaryReader::shape() {
  Shape value(index(limits::kDimensions + 1));
  for (std::int64_t& size : value) {
    size = static_cast<std::int64_t>(index(std::numeric_limits<std::int64_t>::max()));
  }
  return value;
}

std::string_view BinaryReader::take(std::size_t size) {
  if (size > rest_.size()) corrupt("the data ends too early");
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

void BinaryReader::corrupt(std::string_view cause) const {
  fail<FormatError>("{}: corrupt: {}", printable(origin_), cause);
}

}  // namespace shardwright
