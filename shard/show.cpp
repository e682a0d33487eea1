#include "shard/show.h"

#include "shard/fail.h"

namespace shardwright {

std::string shorten(std::string text, std::size_t width) {
  constexpr std::string_view kGap = "[...]";
  if (text.size() <= width) return text;
  const auto inside_character = [&](std::size_t i) { return (text[i] & 0xc0) == 0x80; };
  std::size_t head = (width - kGap.size()) / 2;
  std::size_t tail = text.size() - (width - kGap.size() - head);
  while (head > 0 && inside_character(head)) --head;
  while (tail < text.size() && inside_character(tail)) ++tail;
  text.replace(head, tail - head, kGap);
  return text;
}

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  auto size = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGTPE";
  for (; size >= 1024; size /= 1024) prefixes.remove_prefix(1);
  return fmt::format("{:.{}f} {}iB", size, size < 10 ? 2 : 1, prefixes[0]);
}

std::string show_name(std::string_view name) {
  constexpr std::size_t kNameWidth = 80;
  return name.empty() ? quote(name) : shorten(printable(name), kNameWidth);
}

std::string show_text(std::string_view text, std::size_t width) {
  std::string shown;
  for (std::size_t end = 0; (end = text.find_first_of("\"\\")) != std::string_view::npos;) {
    shown += printable(text.substr(0, end)) + text[end];
    text.remove_prefix(end + 1);
  }
  return shorten(shown + printable(text), width);
}

}  // namespace shardwright
