#pragma once

#include <shardwright/sharding.h>

#include "runtime/names/policy/numbers.h"
#include "runtime/names/policy/pattern.h"

namespace shardwright {

/// A policy's `shard` and `mesh`: how to cut tensors where no target decides.
class ShardRules {
 public:
  void set_mesh(const Setting& mesh);
  void add(const Setting& item, const Lets& lets);
  /// Puts an included policy's items after these. They act on the names below `under`.
  void append(const ShardRules& other, const std::string& under, const Lets& outer);

  /// Over ranks 0 to `ranks` - 1. Scalars are replicated. Throws a PolicyError.
  Sharding sharding(std::string_view name, const Shape& shape, int ranks, Numbers& numbers) const;

 private:
  using NamedNumbers = std::vector<std::pair<std::string, Expression>>;
  struct Item {
    std::string place;
    PatternList patterns;
    /// By the name of a mesh axis, which is empty for all ranks. None means replicated.
    NamedNumbers dims;
    std::vector<Expression> parts;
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
