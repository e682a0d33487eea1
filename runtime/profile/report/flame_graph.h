#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::profile {

struct WeighedStack {
  /// The first is drawn at the top. The texts are the caller's.
  std::vector<std::string_view> frames;
  std::int64_t bytes = 0;
};

/// A frame in a flame graph. Its left edge and its width are in bytes.
struct FlameBox {
  std::string_view name;
  int row = 0;
  std::int64_t left = 0;
  std::int64_t bytes = 0;
};

/// The name of a graph's first box, which spans all stacks.
inline constexpr std::string_view kAllStacks = "all";

/// Lays out a flame graph, for the SVG files and for the page alike. Stacks that start alike share
/// boxes, and the widest come first. Boxes below a ten-thousandth of the whole are left out.
std::vector<FlameBox> flame_graph(const std::vector<WeighedStack>& stacks);

}  // namespace shardwright::profile
