#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// Names that one line stands for.
struct NameGroup {
  /// Printable and short, such as "layers.{0..31}.mlp.weight (32 names)" or "decoder.* (90 names)".
  std::string label;
  /// Positions of the names, ascending.
  std::vector<std::size_t> members;
  /// Whether the label leaves out more than numbers.
  bool has_wildcard = false;
};

/// Divides `names` among at most `max_groups` groups, folding no more than it must: first numbered
/// components, then any digits, then all that follows a common prefix.
std::vector<NameGroup> group_names(std::span<const std::string_view> names, std::size_t max_groups);

/// Printable text cut to at most `width` bytes by leaving out its middle.
std::string shorten(std::string text, std::size_t width);
/// A name as a report shows it: printable, and short enough to share a line.
std::string show_name(std::string_view name);

}  // namespace shardwright
