#pragma once

#include "runtime/state/target/pair_parameters.h"

namespace shardwright {

/// What a target optimizer gets from a saved one, once their parameters have been paired.
struct OptimizerPairing {
  struct Pair {
    GroupedParameter parameter;
    /// Nothing if the saved optimizer does not have the parameter.
    std::optional<std::string> saved_key;
    /// Null if it has no state, as before its first step.
    const Value* saved_state = nullptr;
    /// What the state lacks of that of another parameter in its saved group.
    std::vector<std::string> lacks;
  };

  /// One for each of the target's parameters, unless there are `faults`.
  std::vector<Pair> pairs;
  /// The saved entries that belong to the optimizer as a whole, such as a count of its steps.
  std::vector<Pair> own_entries;
  /// The target's groups, with the hyperparameters that their parameters were saved with.
  Value groups;
  /// For each, the number of the saved group that those come from, if there is one.
  std::vector<std::optional<std::size_t>> sources;
  std::vector<std::string> faults;
};

/// `name`, `groups` and `wanted` are the target optimizer's. `parameters` must have no fault.
OptimizerPairing pair_optimizers(const std::string& name, const Value& groups,
                                 const Parameters& wanted, const OptimizerInFile& in_file,
                                 const ParameterPairs& parameters, const PolicyRules& policy);

/// Memory for a parameter's saved state, in the saved dtypes. Tensors of the shape of `parameter`,
/// which may be null, are laid out as it is. Notes moments of another shape as misfits.
Value allocate_state(const std::string& name, const std::string& saved_name, Value saved,
                     const Value* parameter, Allocator& allocator, Mismatch& mismatch);

}  // namespace shardwright
