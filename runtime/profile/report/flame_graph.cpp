#include "runtime/profile/report/flame_graph.h"

#include <algorithm>
#include <functional>
#include <map>

namespace shardwright::profile {
namespace {

struct FlameNode {
  std::int64_t bytes = 0;
  std::map<std::string_view, FlameNode> children;
};

void place_children(const FlameNode& parent, int row, std::int64_t left,
                    std::vector<FlameBox>& boxes) {
  std::multimap<std::int64_t, std::string_view, std::greater<>> widest_first;
  for (const auto& [name, child] : parent.children) widest_first.emplace(child.bytes, name);
  for (const auto& [bytes, name] : widest_first) {
    if (bytes <= boxes.front().bytes / 10000) break;
    boxes.push_back({name, row, left, bytes});
    place_children(parent.children.at(name), row + 1, left, boxes);
    left += bytes;
  }
}

}  // namespace

std::vector<FlameBox> flame_graph(const std::vector<WeighedStack>& stacks) {
  FlameNode root;
  for (const WeighedStack& stack : stacks) {
    FlameNode* node = &root;
    root.bytes += stack.bytes;
    for (const std::string_view frame : stack.frames) {
      node = &node->children[frame];
      node->bytes += stack.bytes;
    }
  }
  std::vector<FlameBox> boxes{{kAllStacks, 0, 0, root.bytes}};
  place_children(root, 1, 0, boxes);
  return boxes;
}

}  // namespace shardwright::profile
