#include "runtime/names/rewrite/optimizer_state.h"

#include <algorithm>
#include <set>
#include <utility>

#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Makes the new state and groups of one optimizer whose parameters have names. Throws a UsageError
// if the state cannot follow.
class StateRewriter {
 public:
  StateRewriter(const OptimizerLeaves& optimizer, const std::string& rule, Catalog& catalog)
      : optimizer_(optimizer), rule_(rule), catalog_(catalog) {
    const Dict& saved = optimizer.node->value->as<Dict>();
    groups_ = saved.at("param_groups").as<List>();
    const auto* state = saved.at("state").get_if<Dict>();
    for (const GroupedParameter& parameter : optimizer.parameters) {
      const Value* own = state != nullptr ? state->find(parameter.key) : nullptr;
      // Some formats turn a number that is a key into text.
      if (own == nullptr && state != nullptr) own = state->find(key_name(parameter.key));
      if (own != nullptr && !own->is<Dict>())
        fail<UsageError>("it is not a dict for each parameter");
      successors_.push_back({{parameter.name, own != nullptr ? own->as<Dict>() : Dict()}});
    }
  }

  // Replaces the parameters at the positions `numbers`, which are the derivation's inputs, by its
  // outputs. `prefix` is the name of their model.
  void replace(const Derivation& derivation, const std::vector<std::size_t>& numbers,
               const std::string& prefix) {
    const GroupedParameter& first = optimizer_.parameters[numbers[0]];
    std::vector<Parameter> inputs;
    for (const std::size_t number : numbers) {
      const GroupedParameter& own = optimizer_.parameters[number];
      inputs.push_back(std::exchange(successors_[number], {}).at(0));
      if (inputs.back().state.size() != inputs[0].state.size() ||
          (own.group != first.group && settings_of(own.group) != settings_of(first.group))) {
        fail<UsageError>("{} and {} have different hyperparameters or kinds of state",
                         quote(first.name), quote(own.name));
      }
    }
    std::vector<Parameter>& outputs = successors_[numbers[0]];
    for (const std::string& name : derivation.outputs) {
      if (!is_below(name, prefix)) fail<UsageError>("{} is outside its model", quote(name));
      outputs.push_back({name == derivation.inputs[0]->name
                             ? first.name
                             : std::string(relative_name(name, prefix))});
    }
    for (const DictItem& item : inputs[0].state) follow_part(derivation, item.key, inputs, outputs);
  }

  // The new "state" and "param_groups", keyed by name whatever they were keyed by before.
  Dict result() {
    Dict state;
    for (Value& group : groups_) {
      group.as<Dict>().erase("param_names");
      group.as<Dict>()["params"] = List();
    }
    for (std::size_t i = 0; i < successors_.size(); ++i) {
      for (Parameter& parameter : successors_[i]) {
        keys_of_group(groups_[optimizer_.parameters[i].group]).emplace_back(parameter.name);
        if (!parameter.state.empty()) state[parameter.name] = std::move(parameter.state);
      }
    }
    return {{"state", std::move(state)}, {"param_groups", std::move(groups_)}};
  }

 private:
  struct Parameter {
    std::string name;
    Dict state;
  };

  Value settings_of(std::size_t group) const {
    return hyperparameters_of(groups_[group].as<Dict>());
  }
  std::string name_of(const Parameter& parameter, const Value& key) const {
    return join_name(optimizer_.node->name,
                     fmt::format("state.{}.{}", parameter.name, key_name(key)));
  }

  // Makes the outputs' state under one key. A moment goes through the derivation as its parameter
  // does. Anything else, such as the count of steps, must be equal in all inputs, and each output
  // gets a copy.
  void follow_part(const Derivation& derivation, const Value& key,
                   const std::vector<Parameter>& inputs, std::vector<Parameter>& outputs) {
    const Value& first = inputs[0].state.at(key);
    const bool is_moment = is_tensor(first) && key != Value("step") &&
                           shape_of(first) == shape_of(*derivation.inputs[0]->value);
    Entries moments;
    std::vector<std::string> sources;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Value& own = inputs[i].state.at(key);
      const std::string& name = sources.emplace_back(name_of(inputs[i], key));
      if (is_moment && is_tensor(own) && shape_of(own) == shape_of(*derivation.inputs[i]->value)) {
        moments.push_back(entry_of(own));
      } else if (is_moment || (contains_tensor(own) && !(is_tensor(own) && is_tensor(first) &&
                                                         numel(shape_of(own)) == 1))) {
        fail<UsageError>("{} has not its parameter's shape", quote(name));
      } else if (i > 0 && is_tensor(own)) {
        catalog_.equalities.push_back(
            {entry_of(first), entry_of(own),
             fmt::format("{}: {} and {} differ, so the two cannot be one parameter; drop the "
                         "optimizer before this rule",
                         rule_, quote(sources[0]), quote(name))});
      } else if (own != first) {
        fail<UsageError>("{} and {} differ", quote(sources[0]), quote(name));
      }
    }
    const Entries made = is_moment ? derivation.make(moments) : Entries();
    const Origin origin = trace(catalog_, sources, rule_, outputs.size() > 1);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      // A step counter that parameters shared would be advanced once for each.
      outputs[i].state[key] = is_moment          ? StoredTensor(made[i])
                              : is_tensor(first) ? StoredTensor(make_untied_entry(entry_of(first)))
                                                 : first;
      catalog_.origins[name_of(outputs[i], key)] = origin;
    }
  }

  const OptimizerLeaves& optimizer_;
  const std::string& rule_;
  Catalog& catalog_;
  List groups_;
  // What each of the saved parameters has become: itself, several others, or nothing if it was
  // joined to an earlier one.
  std::vector<std::vector<Parameter>> successors_;
};

}  // namespace

LayoutFollower::LayoutFollower(FlatTree& tree) : found_(tree), tensors_(found_.tensors) {
  for (Leaf& leaf : tree.leaves) {
    if (found_.optimizers.empty() && is_tensor(*leaf.value)) tensors_.push_back(&leaf);
  }
  const auto is_stray = [](const Leaf* leaf) { return is_moment(leaf->name); };
  std::ranges::copy_if(tensors_, std::back_inserter(stray_moments_), is_stray);
  for (const OptimizerLeaves& optimizer : found_.optimizers) {
    std::vector<Owner>& owners = owners_.emplace_back();
    if (!all_have_names(optimizer.parameters)) continue;
    for (const OwningModel& model : find_owners(optimizer.parameters, found_.tensor_names)) {
      Owner& owner = owners.emplace_back(Owner{model.prefix});
      for (std::size_t i = 0; i < model.tensors.size(); ++i) {
        if (model.tensors[i]) owner.parameter_of[found_.tensors[*model.tensors[i]]] = i;
      }
    }
    if (owners.empty()) owners.push_back(stand_in_for(optimizer));
  }
}

// A parameter's shape is taken to be that of the largest tensor in its state.
LayoutFollower::Owner LayoutFollower::stand_in_for(const OptimizerLeaves& optimizer) {
  Owner owner;
  for (std::size_t i = 0; i < optimizer.parameters.size(); ++i) {
    const auto state = optimizer.state.find(key_name(optimizer.parameters[i].key));
    if (state == optimizer.state.end()) continue;
    const auto size = [](const Leaf* leaf) {
      return is_tensor(*leaf->value) && leaf->own_name() != "step" ? numel(shape_of(*leaf->value))
                                                                   : -1;
    };
    const Leaf* largest = std::ranges::max(state->second, {}, size);
    if (size(largest) < 0) continue;
    Value& value = stand_in_values_.emplace_back(*largest->value);
    tensors_.push_back(&stand_ins_.emplace_back(Leaf{{optimizer.parameters[i].name, &value}}));
    owner.parameter_of[tensors_.back()] = i;
  }
  return owner;
}

void LayoutFollower::follow(const std::vector<Derivation>& derivations, const std::string& rule,
                            Catalog& catalog) {
  // Where nothing says which parameter some state belongs to, it is taken to be affected if it has
  // the shape of a tensor that the rule changes.
  std::set<Shape> changed;
  std::set<const Leaf*> taken;
  for (const Derivation& derivation : derivations) {
    for (const Leaf* input : derivation.inputs) {
      taken.insert(input);
      if (!is_moment(input->name)) changed.insert(shape_of(*input->value));
    }
  }
  const auto may_be_affected = [&](const Leaf* leaf) {
    return is_tensor(*leaf->value) && !taken.contains(leaf) &&
           changed.contains(shape_of(*leaf->value));
  };
  const auto defect = [&](std::string_view why) {
    return fmt::format(
        "{}: optimizer state cannot follow this rule: {}; drop that state, or leave "
        "it out of the target",
        rule, why);
  };
  for (Leaf* moment : stray_moments_) {
    if (may_be_affected(moment))
      make_unreadable(*moment->value, defect("no group says whose it is"));
  }
  for (std::size_t i = 0; i < owners_.size(); ++i) try {
      const OptimizerLeaves& optimizer = found_.optimizers[i];
      for (const auto& item : optimizer.state) {
        if (owners_[i].empty() && std::ranges::any_of(item.second, may_be_affected))
          fail<UsageError>("it is keyed by position");
      }
      // The optimizer may belong to any of several models, such as a model and its moving average.
      // The first decides what becomes of the state, and the rule must take the same parameters
      // from each of the others. A "way" lists those, by position, for each derivation.
      std::optional<StateRewriter> rewriter;
      std::set<std::vector<std::vector<std::size_t>>> ways;
      for (const Owner& owner : owners_[i]) {
        std::vector<std::vector<std::size_t>> way;
        for (const Derivation& derivation : derivations) {
          std::vector<std::size_t> numbers;
          for (const Leaf* input : derivation.inputs) {
            if (owner.parameter_of.contains(input)) numbers.push_back(owner.parameter_of.at(input));
          }
          if (numbers.empty()) continue;
          if (numbers.size() < derivation.inputs.size())
            fail<UsageError>("it has only some of the parts of {}", quote(derivation.outputs[0]));
          if (ways.empty() && !rewriter) rewriter.emplace(optimizer, rule, catalog);
          if (ways.empty()) rewriter->replace(derivation, numbers, owner.prefix);
          way.push_back(std::move(numbers));
        }
        ways.insert(std::move(way));
      }
      if (ways.size() > 1)
        fail<UsageError>(
            "several models have its parameters, and the rule treats them differently");
      if (rewriter) renewed_[optimizer.node->name] = rewriter->result();
    } catch (const UsageError& error) {
      found_.optimizers[i].make_unreadable(defect(error.what()));
    }
}

void LayoutFollower::install(Catalog& catalog) {
  if (renewed_.empty()) return;
  walk(catalog.root, [&](const std::string& name, Value& node) {
    const auto found = renewed_.find(name);
    if (found == renewed_.end() || as_optimizer(node) == nullptr) return true;
    for (DictItem& item : found->second) node.as<Dict>()[item.key] = std::move(item.value);
    return false;
  });
}

}  // namespace shardwright
