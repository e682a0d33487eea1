#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Fitting names, text and sizes into the lines of a report.
namespace shardwright {

/// Printable text cut to at most `width` bytes by leaving out its middle.
std::string shorten(std::string text, std::size_t width);
/// "1.50 MiB"
std::string format_bytes(std::int64_t bytes);

/// A name as a report shows it: printable, and short enough to share a line.
std::string show_name(std::string_view name);
/// A sentence or regex, shortened, with control characters escaped but its own quotes and
/// backslashes as they are.
std::string show_text(std::string_view text, std::size_t width);

}  // namespace shardwright
