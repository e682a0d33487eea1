#include "formats/common/pickle/literals.h"

#include <simdjson.h>

#include <charconv>
#include <cstdint>

namespace shardwright::pickle {
namespace {

constexpr std::size_t kMaxDigits = 4300;

// Removes `count` hexadecimal digits from the front of `text`.
std::optional<std::uint32_t> take_hex(std::string_view& text, std::size_t count) {
  if (text.size() < count) return std::nullopt;
  std::uint32_t value = 0;
  const char* end = text.data() + count;
  if (std::from_chars(text.data(), end, value, 16).ptr != end) return std::nullopt;
  text.remove_prefix(count);
  return value;
}

char take(std::string_view& text) {
  const char first = text.front();
  text.remove_prefix(1);
  return first;
}

void append_utf8(std::uint32_t point, std::string& out) {
  if (point < 0x80) {
    out += static_cast<char>(point);
    return;
  }
  int rest = point < 0x800 ? 1 : (point < 0x10000 ? 2 : 3);
  out += static_cast<char>(0xff80U >> rest | point >> (6 * rest));
  while (rest-- > 0) out += static_cast<char>(0x80 | (point >> (6 * rest) & 0x3f));
}

}  // namespace

std::optional<std::string> parse_decimal(std::string_view digits) {
  const int sign = digits.starts_with('-') ? -1 : 1;
  if (sign < 0) digits.remove_prefix(1);
  if (digits.empty() || digits.size() > kMaxDigits) return std::nullopt;
  std::string bytes(digits.size() / 2 + 1, '\0');
  for (const char digit : digits) {
    if (digit < '0' || digit > '9') return std::nullopt;
    int carry = sign * (digit - '0');
    for (char& byte : bytes) {
      carry += 10 * static_cast<unsigned char>(byte);
      byte = static_cast<char>(carry);
      carry >>= 8;
    }
  }
  return bytes;
}

std::string_view shortest_integer(std::string_view bytes) {
  while (bytes.size() > 1 &&
         bytes.back() == ((bytes[bytes.size() - 2] & 0x80) != 0 ? '\xff' : '\0')) {
    bytes.remove_suffix(1);
  }
  return bytes;
}

std::optional<double> parse_real(std::string_view text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  return value;
}

std::optional<std::string> parse_quoted(std::string_view text) {
  if (text.size() < 2 || text.front() != text.back() || (text[0] != '\'' && text[0] != '"')) {
    return std::nullopt;
  }
  text = text.substr(1, text.size() - 2);
  constexpr std::string_view kEscapes = "nrt\\'\"";
  constexpr std::string_view kMeanings = "\n\r\t\\'\"";
  std::string bytes;
  while (!text.empty()) {
    if (const char plain = take(text); plain != '\\') {
      bytes += plain;
      continue;
    }
    if (text.empty()) return std::nullopt;
    const char escape = take(text);
    if (const std::size_t known = kEscapes.find(escape); known != std::string_view::npos) {
      bytes += kMeanings[known];
    } else if (const auto code = escape == 'x' ? take_hex(text, 2) : std::nullopt) {
      bytes += static_cast<char>(*code);
    } else {
      return std::nullopt;
    }
  }
  return bytes;
}

std::optional<std::string> parse_raw_unicode(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    std::optional<std::uint32_t> point = static_cast<unsigned char>(take(text));
    if (point == '\\' && (text.starts_with('u') || text.starts_with('U'))) {
      const std::size_t digits = take(text) == 'u' ? 4 : 8;
      point = take_hex(text, digits);
    }
    if (!point || *point > 0x10ffff) return std::nullopt;
    append_utf8(*point, out);
  }
  return out;
}

std::optional<std::string> to_latin1(std::string_view text) {
  std::string bytes;
  bytes.reserve(text.size());
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(take(text));
    if (lead < 0x80) {
      bytes += static_cast<char>(lead);
    } else if ((lead & 0xfe) == 0xc2 && !text.empty() && (text[0] & 0xc0) == 0x80) {
      bytes += static_cast<char>(lead << 6 | (take(text) & 0x3f));
    } else {
      return std::nullopt;
    }
  }
  return bytes;
}

std::size_t latin1_size(std::string_view bytes) {
  std::size_t size = bytes.size();
  for (const unsigned char byte : bytes) size += byte >> 7;
  return size;
}

void append_latin1(std::string_view bytes, std::string& text) {
  const std::size_t begin = text.size();
  text.resize(begin + latin1_size(bytes));
  char* next = text.data() + begin;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) *next++ = static_cast<char>(0xc0 | byte >> 6);
    *next++ = static_cast<char>(byte < 0x80 ? byte : 0x80 | (byte & 0x3f));
  }
}

void stream_latin1(std::string_view bytes, const ByteSink& sink) {
  constexpr std::size_t kStep = 256 << 10;
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += kStep) {
    text.clear();
    append_latin1(bytes.substr(at, kStep), text);
    sink(text);
  }
}

bool is_utf8(std::string_view bytes) { return simdjson::validate_utf8(bytes.data(), bytes.size()); }

}  // namespace shardwright::pickle
