#pragma once

namespace shardwright {

/// A container's items from the last to the first. It stands in for std::views::reverse, since
/// Clang 14 cannot compile libstdc++'s views.
template <class Container>
struct Reversed {
  Container& items;

  auto begin() const { return items.rbegin(); }
  auto end() const { return items.rend(); }
};

template <class Container>
Reversed<Container> reversed(Container& items) {
  return {items};
}

}  // namespace shardwright
