#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/state/target/matching.h"

namespace shardwright {

/// The nodes of a catalog's tree by name, and which of them a target has taken.
class SavedIndex {
 public:
  struct Node {
    std::string name;
    const Value* value = nullptr;
    /// A tensor, an empty dict, or anything else that is no dict and holds no tensor.
    bool is_leaf = false;
    /// Whether another path has the same name.
    bool is_ambiguous = false;
    bool is_taken = false;
    /// Whether nothing is amiss if no rank takes it.
    bool is_spare = false;
    /// The position after its last descendant.
    std::size_t end = 0;
    std::size_t parent = 0;
    /// Set if it is taken for an object that has not declared it.
    std::optional<Leftover::Standing> undeclared;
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
  /// In the saved order. A leaf has none.
  std::vector<Child> children(Node& node);
  /// Marks a node and all below it.
  void take(Node& node);

 private:
  void add(std::string name, const Value& value, std::size_t parent);

  std::vector<Node> nodes_;
};

}  // namespace shardwright
