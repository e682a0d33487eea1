#pragma once

#include "formats/registry/steps/step_scope.h"
#include "runtime/state/target/matching.h"

// A model alone, or a whole training state: which of a step's parts a job is after.
namespace shardwright {

/// Whether it is a module's state dict with nothing beside it.
bool is_just_a_model(const Dict& state);
bool is_just_a_model(const Value& root);

/// What a job with this policy wants of a folder that has the layout of some tool's step.
/// `wants_a_model` says that it fills, or compares, just a model.
StepScope scope_for(const PolicyRules& policy, bool wants_a_model = false);
StepScope scope_for(const PolicyRules& policy, const Target& target);

/// Brings a training state that has a tool's own names into line with the target's keys.
void fit_usual_names(Catalog& catalog, const Target& target);

/// For comparing a step with just a model: moves its weights to the top of its tree.
void lift_weights(Catalog& step);

}  // namespace shardwright
