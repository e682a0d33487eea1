#include "runtime/group/tree.h"

#include <algorithm>

namespace shardwright {
namespace {

// The place of `own` in a tree over the numbers `first` to `end`.
TreePlace place_in_range(int own, int first, int end, int fan_out) {
  TreePlace place;
  while (true) {
    const int width = (end - first - 1 + fan_out - 1) / fan_out;
    if (own == first) {
      for (int child = first + 1; child < end; child += width)
        place.children.push_back({child, std::min(child + width, end)});
      return place;
    }
    place.parent = first;
    first += 1 + (own - first - 1) / width * width;
    end = std::min(first + width, end);
  }
}

}  // namespace

TreePlace TreePlace::of(int rank, int size, int fan_out, std::span<const int> host_starts) {
  const auto hosts = static_cast<int>(host_starts.size());
  const auto start_of = [&](int host) { return host < hosts ? host_starts[host] : size; };
  const auto host =
      static_cast<int>(std::ranges::upper_bound(host_starts, rank) - host_starts.begin()) - 1;
  TreePlace place = place_in_range(rank, start_of(host), start_of(host + 1), fan_out);
  if (rank != start_of(host)) return place;
  const TreePlace among_hosts = place_in_range(host, 0, hosts, fan_out);
  if (host > 0) place.parent = start_of(among_hosts.parent);
  for (const Child& child : among_hosts.children)
    place.children.push_back({start_of(child.rank), start_of(child.end)});
  return place;
}

std::vector<int> TreePlace::neighbours() const {
  std::vector<int> ranks;
  if (parent >= 0) ranks.push_back(parent);
  for (const Child& child : children) ranks.push_back(child.rank);
  return ranks;
}

int tree_height(int size, int fan_out) {
  int height = 0;
  for (; size > 1; size = (size - 1 + fan_out - 1) / fan_out) ++height;
  return height;
}

}  // namespace shardwright
