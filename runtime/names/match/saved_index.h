#pragma once

#include <shardwright/value.h>

#include <span>
#include <string>
#include <vector>

#include "shard/hash_index.h"

namespace shardwright {

/// The nodes of a catalog's tree, parents first, with their names. Matching looks a target's names
/// up in it, and records here which nodes the target takes, so that the others can be reported.
class SavedIndex {
 public:
  struct Node {
    std::string name;
    const Value* value = nullptr;
    /// Whether it is matched as a whole: a tensor, an empty dict, or anything else that is no dict
    /// and holds no tensor. A list of numbers is one leaf.
    bool is_leaf = false;
    /// Whether another path has the same name.
    bool is_ambiguous = false;
    /// Whether this rank's target wants it.
    bool is_taken = false;
    /// Whether it is no error if no rank takes it.
    bool is_spare = false;
    /// The position in nodes() after its last descendant.
    std::size_t end = 0;
    /// The position of its parent.
    std::size_t parent = 0;
    /// Whether it is given to an object that did not have it before, and if so, whether that
    /// deserves a warning.
    bool is_undeclared = false;
    bool may_surprise = false;
  };
  struct Child {
    Value key;
    Node* node = nullptr;
  };

  /// `root` must outlive the index.
  explicit SavedIndex(const Value& root);

  std::span<Node> nodes() { return nodes_; }
  /// For each of `wanted`, which are distinct, its node or null.
  std::vector<Node*> match(std::span<const std::string> wanted, bool through_wrappers);
  /// A node and all below it.
  std::span<Node> subtree(Node& node) { return {&node, nodes_.data() + node.end}; }
  /// The children of a node, in the saved order. A leaf has none.
  std::vector<Child> children(Node& node);
  /// Marks a node and all below it as taken.
  void take(Node& node);

 private:
  void add(std::string name, const Value& value, std::size_t parent);

  std::vector<Node> nodes_;
  // The distinct names, and for each the position of the first node that has it.
  NameIndex names_;
  std::vector<std::size_t> named_;
};

}  // namespace shardwright
