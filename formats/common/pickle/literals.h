#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "shard/byte_chain.h"

namespace shardwright::pickle {

// The ways in which pickles spell numbers and strings. Each gives nothing for a faulty one.

/// A decimal integer of at most 4,300 digits (Python's own limit), as little-endian two's
/// complement.
std::optional<std::string> parse_decimal(std::string_view digits);
/// Little-endian two's complement without the bytes that only repeat the sign.
std::string_view shortest_integer(std::string_view bytes);
std::optional<double> parse_real(std::string_view text);
/// The bytes of a Python 2 string in quotes.
std::optional<std::string> parse_quoted(std::string_view text);
/// Python's "raw-unicode-escape", as UTF-8.
std::optional<std::string> parse_raw_unicode(std::string_view text);
/// The code points of UTF-8 text as one byte each, which is how protocol 2 spells bytes.
std::optional<std::string> to_latin1(std::string_view text);
// The reverse of to_latin1(): the UTF-8 of one code point for each byte, and its size.
std::size_t latin1_size(std::string_view bytes);
void append_latin1(std::string_view bytes, std::string& text);
void stream_latin1(std::string_view bytes, const ByteSink& sink);
bool is_utf8(std::string_view bytes);

}  // namespace shardwright::pickle
