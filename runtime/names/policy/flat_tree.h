#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "shard/catalog.h"

namespace shardwright {

/// A node of a state tree, with its name.
struct TreeNode {
  std::string name;
  Value* value = nullptr;
  const TreeNode* parent = nullptr;  ///< Null for the root.
  const Value* key = nullptr;        ///< In a dict; null in a list or tuple.
  std::size_t position = 0;          ///< Among its parent's children.

  /// Its key or position as part of a name.
  std::string_view own_name() const;
  /// The optimizer of which this is a group's list of parameters, or null.
  const TreeNode* listing_optimizer() const;
};

/// What rules move as a unit: a tensor, a plain value, an empty container, a foreign object, the
/// values of a PerRank, or the list of an optimizer group's parameters. A rule marks what should
/// become of it.
struct Leaf : TreeNode {
  std::string new_name;               ///< Empty if it stays.
  const std::string* rule = nullptr;  ///< What moved it, as Origin::rule has it.
  bool dropped = false;
  /// Whether a layout rule has replaced its value.
  bool is_derived = false;
  /// The other leaves that went into it, and the other values that it gives, with their names.
  std::vector<std::string> other_sources;
  std::vector<std::pair<std::string, Value>> siblings;

  bool moves() const { return !new_name.empty(); }
  const std::string& final_name() const { return moves() ? new_name : name; }
};

/// A state tree as lists of its containers and leaves, in tree order. It points into the tree.
struct FlatTree {
  explicit FlatTree(Value& root);
  FlatTree(const FlatTree&) = delete;
  FlatTree& operator=(const FlatTree&) = delete;

  std::deque<TreeNode> branches;
  std::deque<Leaf> leaves;
};

/// The origin of what `rule` makes from the leaves that now have these names.
Origin trace(const Catalog& catalog, const std::vector<std::string>& sources,
             const std::string& rule, bool is_part);

/// Moves, adds and drops the leaves of `catalog`, from which `tree` was made, as they are marked,
/// and records their origins. Uses `tree` up. Throws a PolicyError if names collide.
///
/// A moved leaf goes into the deepest container whose name starts its new name, and takes along the
/// containers whose keys still end it. Containers that lose all their leaves vanish, and a list
/// left with gaps becomes a dict with integer keys, so that no other name changes.
void rebuild(FlatTree& tree, Catalog& catalog);

}  // namespace shardwright
