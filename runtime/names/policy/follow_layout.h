#pragma once

#include "runtime/names/optimizer/owners.h"
#include "runtime/names/policy/derivation.h"
#include "runtime/names/policy/saved_optimizers.h"

namespace shardwright {

/// Takes optimizer state through a layout rule along with its parameters. State that cannot follow
/// gets a defect that says why.
class LayoutFollower {
 public:
  explicit LayoutFollower(FlatTree& tree);

  /// The tensors that the rule may act on: none of an optimizer's, but a stand-in for each
  /// parameter of an optimizer whose model is not in the tree.
  const Leaves& tensors() const { return tensors_; }
  /// Before the derivations are marked.
  void follow(const std::vector<Derivation>& derivations, const std::string& rule,
              Catalog& catalog);
  /// After the tree has been rebuilt.
  void install(Catalog& catalog);

 private:
  /// For each model that an optimizer may belong to.
  struct Owner {
    std::string prefix;
    std::unordered_map<const Leaf*, std::size_t> parameter_of;
  };

  Owner stand_in_for(const SavedOptimizer& optimizer);

  SortedLeaves sorted_;
  Leaves tensors_;
  Leaves stray_moments_;
  std::vector<std::vector<Owner>> owners_;
  std::deque<Leaf> stand_ins_;
  std::deque<Value> stand_in_values_;
  std::map<std::string, Dict> renewed_;
};

}  // namespace shardwright
