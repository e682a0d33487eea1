#pragma once

#include <map>

#include "runtime/names/optimizer/optimizer.h"
#include "runtime/names/rewrite/derivation.h"

// A rule names a model's parameters, and the optimizer state of those parameters must follow them:
// to a new name, or through a transposition or a split.
//
// Sometimes it cannot, for example if it is keyed by position and the rule reorders parameters.
// That is no error yet, since the load may want only the model. The state's entries get a defect
// that says why, and whoever does read them is refused.
namespace shardwright {

/// The leaves of one optimizer whose groups list its parameters.
struct OptimizerLeaves {
  /// Gives each tensor of its state this defect.
  void make_unreadable(const std::string& defect) const;

  const TreeNode* node = nullptr;
  Parameters parameters;
  /// The leaves of each parameter's state, by key_name() of its key.
  std::map<std::string, Leaves, std::less<>> state;
  /// For each group, its "params" and any "param_names".
  std::vector<Leaves> lists;
};

/// The leaves of a tree, divided between its optimizers and everything else.
struct TreeOptimizers {
  explicit TreeOptimizers(FlatTree& tree);

  std::vector<OptimizerLeaves> optimizers;
  /// The tensors outside the optimizers, and their names. Both are empty if there is no optimizer.
  Leaves tensors;
  std::vector<std::string_view> tensor_names;
};

/// Replaces a tensor by one of the same dtype and shape that has this defect.
void make_unreadable(Value& tensor, const std::string& defect);

/// For a rule that renames or drops. Once it has marked its leaves, this marks each optimizer's
/// state to move or go with its parameter, and updates the groups' lists. `rule` must last until
/// rebuild().
void follow_parameters(FlatTree& tree, const Catalog& catalog, const std::string& rule);

/// For a layout rule: does to each parameter's state what the rule does to the parameter. Make one
/// before the rule runs, and then call follow() and install().
class LayoutFollower {
 public:
  explicit LayoutFollower(FlatTree& tree);

  /// The tensors that the rule may act on, which are none of an optimizer's. If an optimizer's
  /// model is not in the tree, there is a stand-in for each of its parameters, so that one policy
  /// serves both the model's file and the optimizer's.
  const Leaves& tensors() const { return tensors_; }
  /// Works out each optimizer's new state. Call it before mark_derivations() changes the leaves.
  void follow(const std::vector<Derivation>& derivations, const std::string& rule,
              Catalog& catalog);
  /// Puts the new state into the catalog. Call it after rebuild().
  void install(Catalog& catalog);

 private:
  /// A model that an optimizer may belong to.
  struct Owner {
    std::string prefix;
    /// For the leaf of each parameter, its position in the optimizer.
    std::unordered_map<const Leaf*, std::size_t> parameter_of;
  };

  Owner stand_in_for(const OptimizerLeaves& optimizer);

  TreeOptimizers found_;
  Leaves tensors_;
  /// Tensors that are named like moments, but lie in no optimizer that lists its parameters.
  Leaves stray_moments_;
  /// For each optimizer. One that is keyed by position has none.
  std::vector<std::vector<Owner>> owners_;
  std::deque<Leaf> stand_ins_;
  std::deque<Value> stand_in_values_;
  /// The new "state" and "param_groups", by the optimizer's name.
  std::map<std::string, Dict> renewed_;
};

}  // namespace shardwright
