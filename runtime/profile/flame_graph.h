#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardwright::profile {

struct WeighedStack {
  /// The outermost first. The texts are the caller's.
  std::vector<std::string_view> frames;
  std::int64_t bytes = 0;
};

/// A line for each stack, as flamegraph.pl and speedscope read them.
std::string folded(const std::vector<WeighedStack>& stacks);
/// An SVG file without scripts, whose first frames are at the top.
std::string flame_graph(const std::vector<WeighedStack>& stacks, std::string_view title);

}  // namespace shardwright::profile
