#pragma once

#include <shardwright/sharding.h>

#include "runtime/names/syntax/numbers.h"
#include "runtime/names/syntax/pattern.h"

namespace shardwright {

/// A policy's `shard` and `mesh`. They say how to cut tensors where there is no target to decide
/// that, as in a conversion.
class ShardRules {
 public:
  void set_mesh(const Setting& mesh);
  /// Adds an item of `shard`.
  void add(const Setting& item, const Lets& lets);
  /// Puts an included policy's items after these. They act on the names below `under`.
  void append(const ShardRules& other, const std::string& under, const Lets& outer);

  /// The sharding of a tensor over ranks 0 to `ranks` - 1, by the first item that matches, or else
  /// along dim 0. Scalars are replicated. Throws a PolicyError if the item does not fit.
  Sharding sharding(std::string_view name, const Shape& shape, int ranks, Numbers& numbers) const;

 private:
  using NamedNumbers = std::vector<std::pair<std::string, Expression>>;
  struct Item {
    std::string place;
    PatternList patterns;
    /// The dim to cut, by the name of the mesh axis that cuts it. The empty name means all ranks in
    /// a line. Without any, the tensor is replicated.
    NamedNumbers dims;
    /// For a fused tensor, the proportions of its parts, each of which is cut by itself.
    std::vector<Expression> parts;
    /// Whether `parts` count heads, which must not be cut in two.
    bool are_parts_heads = false;
    std::string under;
    Lets lets;
  };

  Mesh mesh_of(int ranks, Numbers& numbers) const;
  Sharding cut(const Item& item, const Shape& shape, int ranks, Numbers& numbers) const;

  NamedNumbers mesh_;
  std::vector<Item> items_;
};

}  // namespace shardwright
