#include "runtime/names/pairing/interleaving.h"

#include <algorithm>
#include <map>

namespace shardwright {
namespace {

// For each group, the saved position that it would give out next.
using Cursors = std::vector<std::size_t>;

struct Way {
  // Whether the parameters so far can be dealt out in another way too, with the same cursors.
  bool has_rival = false;
  // The group that got the last of them.
  std::size_t group = 0;
};

}  // namespace

// Deals out one parameter after another, and follows every way that the shapes still allow.
std::optional<std::vector<std::size_t>> find_only_interleaving(
    const std::vector<const Shape*>& shapes, const std::vector<SavedPosition>& saved) {
  // So many open ways will hardly come down to one, and following them would take long.
  constexpr std::size_t kMostWays = 256;
  if (shapes.size() != saved.size()) return std::nullopt;
  Cursors starts;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    if (i == 0 || saved[i].group != saved[i - 1].group) starts.push_back(i);
  }
  const auto fits = [&](std::size_t group, std::size_t position, const Shape* shape) {
    if (position == saved.size() || saved[position].group != saved[starts[group]].group)
      return false;
    const std::vector<Shape>& stored = saved[position].shapes;
    return shape == nullptr || stored.empty() || std::ranges::count(stored, *shape) > 0;
  };

  std::vector<std::map<Cursors, Way>> ways{{{starts, {}}}};
  for (const Shape* shape : shapes) {
    std::map<Cursors, Way> next;
    for (const auto& [cursors, way] : ways.back()) {
      for (std::size_t group = 0; group < cursors.size(); ++group) {
        if (!fits(group, cursors[group], shape)) continue;
        Cursors moved = cursors;
        ++moved[group];
        const auto [place, is_new] = next.try_emplace(std::move(moved), Way{way.has_rival, group});
        if (!is_new) place->second.has_rival = true;
      }
    }
    if (next.empty() || next.size() > kMostWays) return std::nullopt;
    ways.push_back(std::move(next));
  }

  // All groups are used up by now, so every way has ended with the same cursors.
  if (ways.back().begin()->second.has_rival) return std::nullopt;
  Cursors cursors = ways.back().begin()->first;
  std::vector<std::size_t> positions(shapes.size());
  for (std::size_t i = shapes.size(); i > 0; --i)
    positions[i - 1] = --cursors[ways[i].at(cursors).group];
  return positions;
}

}  // namespace shardwright
