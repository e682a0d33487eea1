#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "shard/catalog.h"

// Rewriting a catalog's tree on behalf of a rule. Start here.
//
// A rule thinks in dotted names, while the tree has nested containers, typed keys and attributes
// that must survive. So a rule never edits the tree itself. The tree is listed as a FlatTree, the
// rule marks the leaves that it wants to rename, drop or replace, and rebuild() then makes the new
// tree in one go, which also lets names swap.
//
// What belongs to a tensor goes with it, without the rule's help: block scales (derivation.h),
// optimizer state (optimizer_state.h) and its module's metadata (module_metadata.h). This folder
// uses optimizer/, and knows no particular rule.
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
};

/// What rules move as a unit: a tensor, a plain value, an empty container, a foreign object, the
/// values of a PerRank, or the list of an optimizer group's parameters. A rule marks what should
/// become of it.
struct Leaf : TreeNode {
  /// If this is a group's list of parameters, the optimizer that the group belongs to.
  const TreeNode* listing_optimizer = nullptr;

  std::string new_name;               ///< Empty if it stays.
  const std::string* rule = nullptr;  ///< The rule that marked it, as in Origin::rule.
  bool dropped = false;
  /// Whether a layout rule has replaced its value.
  bool is_derived = false;
  /// If it is made from several leaves, the names of the others, which are dropped.
  std::vector<std::string> other_sources;
  /// If it gives several values, the names and values of the others.
  std::vector<std::pair<std::string, Value>> siblings;

  bool moves() const { return !new_name.empty(); }
  const std::string& final_name() const { return moves() ? new_name : name; }
};

using Leaves = std::vector<Leaf*>;

/// A state tree as lists of its containers and leaves, in tree order. It points into the tree.
struct FlatTree {
  explicit FlatTree(Value& root);
  FlatTree(const FlatTree&) = delete;
  FlatTree& operator=(const FlatTree&) = delete;

  std::deque<TreeNode> branches;
  std::deque<Leaf> leaves;
};

/// The origin of what `rule` makes from the leaves that are now called `sources`. `is_part` is as
/// in Origin.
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
