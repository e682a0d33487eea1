#pragma once

#include <string>
#include <vector>

#include <shardwright/value.h>

namespace shardwright {

/// What two trees have under one name. Either is null if its tree has nothing there.
struct LeafPair {
  std::string name;
  const Value* first = nullptr;
  const Value* second = nullptr;
};

/// The tensors and plain values of two trees, which must outlive the result, by name. Dicts only
/// give names, since a flat format may have lost the nesting.
std::vector<LeafPair> pair_leaves(const Value& first, const Value& second);

/// A tensor's dtype and shape, or a plain value, which if it is long is cut to where it parts
/// from `other`, if there is one.
std::string describe_leaf(const Value& leaf, const Value* other);

}  // namespace shardwright
