#pragma once

#include "runtime/names/optimizer/param_groups.h"
#include "runtime/state/target/matching.h"
#include "runtime/state/target/saved_optimizer.h"

namespace shardwright {

using Parameters = std::vector<GroupedParameter>;
using Positions = std::vector<std::optional<std::size_t>>;

/// A tensor of the target outside its optimizers, or a key of one of its modules.
struct ModelTensor {
  std::string_view name;
  /// Null for a hosted module's.
  const Value* tensor = nullptr;
  /// What it is loaded from, or null.
  const SavedIndex::Node* saved = nullptr;
};

/// What there is to tell an optimizer's parameters by.
struct ModelEvidence {
  /// In the target's order.
  const std::vector<ModelTensor>& tensors;
  SavedIndex& saved;
  const MatchContext& context;
};

/// Which parameter of a saved optimizer each parameter of the target's is.
struct ParameterPairs {
  /// For each, its position in the saved optimizer, if that has it. Empty if there is a fault.
  Positions positions;
  /// For each, the target's tensor, or null.
  std::vector<const Value*> tensors;
  /// Whether they are paired by position, with nothing to show that the order is the saved one.
  bool is_unchecked = false;
  std::string fault;
};

/// Pairs by name where both sides have names, and follows a module's hook that renames a parameter.
/// Otherwise pairs by position, unless the checkpoint shows that this may be wrong. `optimizer` is
/// the target's, at `name`, and lists the parameters `wanted`.
ParameterPairs pair_parameters(const std::string& name, const Dict& optimizer,
                               const Parameters& wanted, const OptimizerInFile& saved,
                               const ModelEvidence& models);

}  // namespace shardwright
