#pragma once

#include "runtime/names/adapter/adapter.h"
#include "runtime/names/rewrite/flat_tree.h"

namespace shardwright {

/// A catalog's tensors, by the names that an adapter has for them.
///
/// The two may differ in wrappers, and in one prefix that either has throughout. The catalog's is a
/// key such as "model" in a snapshot. The adapter's is a base model's name, such as "transformer",
/// which some files leave out.
class BaseWeights {
 public:
  /// The leaves must outlive it.
  BaseWeights(const Leaves& leaves, const Adapter& adapter);

  /// Null if there is none.
  Leaf* find(const std::string& name) const;
  /// What the catalog would call a tensor that it lacks.
  std::string name_for(const std::string& name) const;
  /// By their names without wrappers and without the catalog's prefix.
  const std::map<std::string, Leaf*>& all() const { return tensors_; }
  /// Says which prefixes fit equally well, or is empty.
  const std::string& ambiguity() const { return ambiguity_; }

 private:
  std::map<std::string, Leaf*> tensors_;
  // The start of the catalog's names as it has them, wrappers and all.
  std::string added_;
  std::string left_out_;
  std::string ambiguity_;
};

}  // namespace shardwright
