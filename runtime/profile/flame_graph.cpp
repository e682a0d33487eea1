#include "runtime/profile/flame_graph.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright::profile {
namespace {

constexpr int kGraphWidth = 1200;
constexpr int kRowHeight = 18;
constexpr int kTitleHeight = 30;
constexpr double kLetterWidth = 7.3;

struct FlameNode {
  std::int64_t bytes = 0;
  std::map<std::string_view, FlameNode> children;
};

std::string xml_text(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    escaped += letter == '<'   ? "&lt;"
               : letter == '>' ? "&gt;"
               : letter == '&' ? "&amp;"
                               : std::string(1, letter);
  }
  return escaped;
}

std::string shortened(std::string text, double width) {
  auto room = static_cast<std::size_t>(std::max((width - 6) / kLetterWidth, 0.0));
  if (text.size() <= room) return text;
  if (room < 4) return {};
  // Not in the middle of a UTF-8 character.
  for (--room; room > 0 && (text[room] & 0xc0) == 0x80;) --room;
  return text.substr(0, room) + "…";
}

// Returns how many rows are in use.
int draw_children(const FlameNode& parent, double left, int row, double scale, std::string& svg) {
  int rows = row;
  for (const auto& [name, node] : parent.children) {
    const double width = static_cast<double>(node.bytes) * scale;
    if (width >= 0.5) {
      const std::string text = printable(name);
      const int top = kTitleHeight + row * kRowHeight;
      svg += fmt::format(
          R"svg(<g><title>{}: {}</title><rect x="{:.1f}" y="{}" width="{:.1f}" height="{}" )svg"
          R"svg(fill="hsl({},85%,72%)" stroke="white"/><text x="{:.1f}" y="{}">{}</text></g>)svg"
          "\n",
          xml_text(text), format_bytes(node.bytes), left, top, width, kRowHeight,
          12 + std::hash<std::string_view>()(name) % 36, left + 3, top + kRowHeight - 5,
          xml_text(shortened(text, width)));
      rows = std::max(rows, draw_children(node, left, row + 1, scale, svg));
    }
    left += width;
  }
  return rows;
}

}  // namespace

std::string folded(const std::vector<WeighedStack>& stacks) {
  std::string text;
  for (const WeighedStack& stack : stacks) {
    for (const std::string_view frame : stack.frames) {
      for (const char letter : printable(frame)) {
        if (letter == ';') {
          text += "\\x3b";
        } else {
          text += letter;
        }
      }
      text += ';';
    }
    text.back() = ' ';
    text += fmt::format("{}\n", stack.bytes);
  }
  return text;
}

std::string flame_graph(const std::vector<WeighedStack>& stacks, std::string_view title) {
  FlameNode root;
  for (const WeighedStack& stack : stacks) {
    FlameNode* node = &root;
    root.bytes += stack.bytes;
    for (const std::string_view frame : stack.frames) {
      node = &node->children[frame];
      node->bytes += stack.bytes;
    }
  }
  std::string boxes;
  const double scale = kGraphWidth / std::max(static_cast<double>(root.bytes), 1.0);
  const int height = kTitleHeight + draw_children(root, 0, 0, scale, boxes) * kRowHeight;
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}" )"
      R"(font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/>)"
      "\n<text x=\"3\" y=\"20\" font-size=\"15\">{2}: {3}</text>\n{4}</svg>\n",
      kGraphWidth, height, xml_text(title), format_bytes(root.bytes), boxes);
}

}  // namespace shardwright::profile
