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
  /// What the label's `*` stands for in the first member; empty if the label has none.
  std::string_view hidden;
};

/// Divides `names` among at most `max_groups` groups, folding no more than it must: first numbered
/// components, then any digits, then all that follows a common prefix.
std::vector<NameGroup> group_names(std::span<const std::string_view> names, std::size_t max_groups);

/// The labels of those groups: at most `max_lines` lines that stand for all of `names`.
std::vector<std::string> summarise_names(const std::vector<std::string>& names,
                                         std::size_t max_lines);

}  // namespace shardwright
