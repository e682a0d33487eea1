#include "runtime/jobs/open/step_parts.h"

#include <algorithm>

#include "formats/registry/steps/layouts.h"
#include "runtime/names/match/usual_names.h"
#include "runtime/state/target/hosted.h"
#include "shard/subclasses.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

std::vector<std::string> keys_of(const Dict& state) {
  std::vector<std::string> keys;
  for (const DictItem& item : state) keys.push_back(key_name(item.key));
  return keys;
}

bool wants_just_a_model(const Target& target) {
  if (target.state != nullptr) return is_just_a_model(*target.state);
  return dynamic_cast<Module*>(target.object) != nullptr ||
         dynamic_cast<HostedModule*>(target.object) != nullptr;
}

std::vector<std::string> keys_of(const Target& target) {
  if (target.state != nullptr) return keys_of(*target.state);
  if (const auto* hosted = dynamic_cast<HostedModule*>(target.object)) return hosted->keys();
  return target.object != nullptr ? keys_of(target.object->state_dict())
                                  : std::vector<std::string>();
}

}  // namespace

bool is_just_a_model(const Dict& state) {
  return !state.empty() && std::ranges::all_of(state, [](const DictItem& item) {
    return is_tensor(item.value) || subclass_of(item.value) != nullptr ||
           key_name(item.key).ends_with("_extra_state");
  });
}

bool is_just_a_model(const Value& root) {
  return root.is<Dict>() && is_just_a_model(root.as<Dict>());
}

// A selection starts at the top of the step if it names a part of that, and else at the weights.
StepScope scope_for(const PolicyRules& policy, bool wants_a_model) {
  const std::string_view first = components_of(policy.select())[0];
  if (first == "model") return StepScope::model;
  if (steps::is_key_of_a_step(first)) return StepScope::whole;
  if (wants_a_model) return StepScope::weights;
  return policy.select_label().empty() ? StepScope::whole : StepScope::top;
}

StepScope scope_for(const PolicyRules& policy, const Target& target) {
  const StepScope scope = scope_for(policy, wants_just_a_model(target));
  // A resume must see the other parts, to warn that it leaves them out.
  const bool has_only_model = target.state != nullptr && target.state->size() == 1 &&
                              target.state->contains("model") && !target.warns_of_unused;
  return has_only_model && policy.select_label().empty() ? StepScope::model : scope;
}

void fit_usual_names(Catalog& catalog, const Target& target) {
  if (!has_names_of_a_tool(catalog)) return;
  const std::vector<std::string> keys = keys_of(target);
  if (!wants_just_a_model(target)) return give_usual_names(catalog, keys);
  if (!keys.empty()) keep_model_with(catalog, keys[0]);
}

void lift_weights(Catalog& step) {
  if (step.tool.empty()) return;
  Dict& root = step.root.as<Dict>();
  const Value* model = root.find("model");
  const auto is_taken = [&](const DictItem& item) { return root.contains(item.key); };
  if (model == nullptr || !model->is<Dict>() || std::ranges::any_of(model->as<Dict>(), is_taken))
    return;
  Value weights = root.pop("model");
  for (DictItem& item : root) weights.as<Dict>()[item.key] = std::move(item.value);
  step.root = std::move(weights);
}

}  // namespace shardwright
