#pragma once

#include <span>
#include <vector>

namespace shardwright {

/// One rank's place in the tree along which rounds travel. Rank 0 is the root.
///
/// Every subtree is a range of consecutive ranks, which starts with its own root. So a rank that
/// merges its children's values, one after another, merges them in the order of the ranks.
struct TreePlace {
  /// The subtree of ranks `rank` to `end`.
  struct Child {
    int rank = 0;
    int end = 0;
    friend bool operator==(const Child&, const Child&) = default;
  };

  /// `host_starts` has the lowest rank of each host, in ascending order from 0. That rank is the
  /// only one of its host with neighbours on other hosts. It has up to `fan_out` children there and
  /// as many at home; any other rank has up to `fan_out`.
  static TreePlace of(int rank, int size, int fan_out, std::span<const int> host_starts);

  /// The parent and the children.
  std::vector<int> neighbours() const;

  /// -1 for the root.
  int parent = -1;
  /// In ascending order.
  std::vector<Child> children;
};

/// How many levels lie below the root, if all ranks are on one host. With several hosts, there are
/// at most twice as many.
int tree_height(int size, int fan_out);

}  // namespace shardwright
