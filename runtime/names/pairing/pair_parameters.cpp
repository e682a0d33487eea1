#include "runtime/names/pairing/pairing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "runtime/names/match/target_attributes.h"
#include "runtime/names/pairing/interleaving.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

std::vector<std::size_t> group_sizes(const Value& groups) {
  std::vector<std::size_t> sizes;
  for (const Value& group : groups.as<List>()) sizes.push_back(keys_of_group(group).size());
  return sizes;
}

// Whether the groups' settings show that they are the saved ones, in another order.
bool are_groups_reordered(const Value& own, const Value& saved) {
  const auto settings_of = [](const Value& groups) {
    std::vector<List> settings;
    for (const Value& value : groups.as<List>()) {
      const Dict& group = value.as<Dict>();
      List& list = settings.emplace_back();
      // A scheduler changes the rate, and notes the one that the group was made with.
      for (const char* key :
           {group.contains("initial_lr") ? "initial_lr" : "lr", "weight_decay", "name"}) {
        const Value* setting = group.find(key);
        list.push_back(setting != nullptr && !is_tensor(*setting) ? *setting : Value());
      }
    }
    return settings;
  };
  const std::vector<List> first = settings_of(own);
  const std::vector<List> second = settings_of(saved);
  return first != second && std::ranges::is_permutation(first, second);
}

Parameters with_names(Parameters parameters, const Value& names) {
  for (std::size_t i = 0; i < parameters.size(); ++i)
    parameters[i].name = names.as<List>().at(i).as<std::string>();
  return parameters;
}

bool differ_only_by_prefix(std::string_view a, std::string_view b) {
  const std::string first = without_wrappers(a);
  const std::string second = without_wrappers(b);
  return first == second || ends_in(first, second) || ends_in(second, first);
}

// Finds the parameters among the tensors below `prefix`. That goes through wrappers, since a state
// dict may lack some that a parameter's name has, and the other way round.
OwningModel model_at(const std::string& prefix, const Parameters& parameters,
                     const std::vector<ModelTensor>& tensors) {
  std::vector<std::string> wanted;
  for (const GroupedParameter& parameter : parameters)
    wanted.push_back(join_name(prefix, parameter.name));
  return {prefix, match_through_wrappers({wanted.begin(), wanted.end()}, names_of(tensors))};
}

// The model among `tensors` that has the parameters; of several, the nearest to the optimizer. It
// has no tensors if there is none.
OwningModel owner_among(const std::string& optimizer, const Parameters& parameters,
                        const std::vector<ModelTensor>& tensors) {
  std::vector<OwningModel> models;
  if (all_have_names(parameters)) {
    BareNames bare;
    std::vector<std::string_view> names = names_of(tensors);
    for (std::string_view& name : names) name = bare(name);
    models = find_owners(parameters, names);
  }
  if (models.empty()) return {"", Positions(parameters.size())};
  const auto nearness = [&](const OwningModel& model) {
    const auto own = components_of(optimizer);
    return std::ranges::mismatch(own, components_of(model.prefix)).in1 - own.begin();
  };
  return model_at(std::ranges::max_element(models, {}, nearness)->prefix, parameters, tensors);
}

// The optimizer's model: the one that a binding has named, or else the likeliest.
OwningModel owner_of(const std::string& name, const Dict& optimizer, const Parameters& parameters,
                     const std::vector<ModelTensor>& tensors) {
  const Value* model = optimizer.attributes().find(attribute::kModel);
  return model != nullptr ? model_at(model->as<std::string>(), parameters, tensors)
                          : owner_among(name, parameters, tensors);
}

// Some tools sort a state dict's keys, which puts a layer's "bias" before its "weight". The order
// of such a dict says nothing about the model that it came from.
bool was_sorted(const Value& state) {
  std::vector<std::string> keys;
  for_each_child(state, [&](const Value& key, const Value&) { keys.push_back(key_name(key)); });
  const auto is_bias_of_a_weight = [&](const std::string& key) {
    return last_component(key) == "bias" &&
           std::ranges::binary_search(keys, join_name(parent_name(key), "weight"));
  };
  return std::ranges::is_sorted(keys) && std::ranges::any_of(keys, is_bias_of_a_weight);
}

// Where each parameter comes in the target's model and in the checkpoint's. `in_target` has their
// positions among `tensors`.
//
// Only the order within one saved state dict is that of a model. The dicts themselves are taken to
// come in the target's order, so each gets a range of places that starts with its first tensor.
std::vector<OrderedParameter> in_both_orders(const Positions& in_target,
                                             const std::vector<ModelTensor>& tensors,
                                             SavedIndex& saved) {
  const std::span<SavedIndex::Node> nodes = saved.nodes();
  std::unordered_map<std::size_t, std::optional<std::size_t>> dict_starts;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].saved == nullptr) continue;
    const auto [start, is_new] = dict_starts.try_emplace(tensors[i].saved->parent);
    if (is_new && !was_sorted(*nodes[start->first].value)) start->second = i * nodes.size();
  }
  std::vector<OrderedParameter> parameters(in_target.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const SavedIndex::Node* node = in_target[i] ? tensors[*in_target[i]].saved : nullptr;
    if (node == nullptr || !is_tensor(*node->value)) continue;
    parameters[i].shape = &shape_of(*node->value);
    if (const auto start = dict_starts.at(node->parent)) {
      parameters[i].places = OrderedParameter::Places{
          *in_target[i], *start + static_cast<std::size_t>(node - nodes.data())};
    }
  }
  return parameters;
}

// Which side has names decides how parameters are paired:
//
// - Both: by name (pair_named).
// - Not the checkpoint: by position, after comparing the orders of the two models
//   (pair_with_nameless).
// - Only the checkpoint: by the names that a binding has found for the target's parameters, or else
//   by position (pair_nameless_with_named).
class ParameterPairer {
 public:
  ParameterPairer(const TargetOptimizer& optimizer, const ModelEvidence& models)
      : target_(optimizer),
        name_(optimizer.name),
        optimizer_(*optimizer.dict),
        in_file_(optimizer.in_file),
        models_(models),
        wanted_(optimizer.parameters),
        saved_(in_file_.parameters),
        owner_(owner_of(name_, optimizer_, wanted_, models.tensors)) {
    if (const Value* namings = optimizer_.attributes().find(attribute::kParameterNames))
      namings_ = namings->as<List>();
  }

  ParameterPairs run() && {
    find_tensors();
    if (!all_have_names(saved_)) {
      pair_with_nameless();
    } else if (all_have_names(wanted_)) {
      pair_named();
    } else {
      pair_nameless_with_named();
    }
    return std::move(pairs_);
  }

 private:
  // Takes the parameters' tensors from the binding's hint, or else from the model.
  void find_tensors() {
    const Value* given = optimizer_.attributes().find(attribute::kParameters);
    for (std::size_t i = 0; i < wanted_.size(); ++i) {
      const ModelTensor* own = tensor_of(i);
      const Value* in_model = own != nullptr ? own->tensor : nullptr;
      const Value* tensor = given != nullptr ? &given->as<List>().at(i) : in_model;
      // A lazy parameter has no shape yet, and is given as None.
      pairs_.tensors.push_back(tensor != nullptr && !tensor->is<None>() ? tensor : nullptr);
    }
  }

  const ModelTensor* tensor_of(std::size_t parameter) const {
    const auto position = owner_.tensors[parameter];
    return position ? &models_.tensors[*position] : nullptr;
  }

  Positions by_name(const std::vector<std::string_view>& wanted) const {
    Positions positions = match_through_wrappers(wanted, names_of(saved_));
    for (std::size_t i = 0; i < positions.size() && !models_.policy.matches_wrappers(); ++i) {
      if (positions[i] && saved_[*positions[i]].name != wanted[i]) positions[i].reset();
    }
    return positions;
  }

  void pair_named() {
    pairs_.positions = by_name(as_saved_model_names_them());
    if (in_file_.is_flat) refuse_rules_that_miss_the_state();
    // If no name matched and a prefix is the reason, that is an error even under a policy that
    // allows missing names, which would otherwise leave the whole optimizer empty.
    if (wanted_.empty() || in_file_.state->empty() ||
        std::ranges::any_of(pairs_.positions, [](const auto& one) { return one.has_value(); })) {
      return;
    }
    for (const GroupedParameter& saved : saved_) {
      if (!differ_only_by_prefix(wanted_[0].name, saved.name)) continue;
      pairs_.fault = fmt::format(
          "{} would get none of its saved state, which has {} for {}; rename the parameters with a "
          "rule",
          quote(name_), quote(saved.name), quote(wanted_[0].name));
      return;
    }
  }

  // The target's parameters, under the names that they are loaded from. A module's hook may load
  // one from another name, and its saved state then lies under that name too.
  std::vector<std::string_view> as_saved_model_names_them() const {
    std::vector<std::string_view> wanted = names_of(wanted_);
    const std::string prefix = bare_path(owner_.prefix);
    std::unordered_map<std::string, const std::string*> saved_names;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const ModelTensor* own = tensor_of(i);
      if (own == nullptr || own->saved == nullptr || own->saved->name == own->name) continue;
      const std::string source = without_wrappers(own->saved->name);
      if (source == without_wrappers(own->name) || !is_below(source, prefix)) continue;
      if (saved_names.empty()) {
        for (const GroupedParameter& saved : saved_)
          saved_names.emplace(without_wrappers(saved.name), &saved.name);
      }
      const auto found = saved_names.find(std::string(relative_name(source, prefix)));
      if (found != saved_names.end()) wanted[i] = *found->second;
    }
    return wanted;
  }

  // Flattened state does not follow its parameter by itself. So if a rule has changed a parameter
  // and not that state, the state under the parameter's name is no longer its own.
  void refuse_rules_that_miss_the_state() {
    const Catalog& catalog = models_.catalog;
    for (std::size_t i = 0; i < wanted_.size() && !catalog.origins.empty(); ++i) {
      const ModelTensor* own = tensor_of(i);
      if (own == nullptr || own->saved == nullptr || !pairs_.positions[i]) continue;
      const std::string& key = saved_[*pairs_.positions[i]].name;
      const Origin* origin = catalog.origin_of(own->saved->name);
      const auto state = in_file_.state_nodes.find(key);
      if (origin == nullptr || state == in_file_.state_nodes.end()) continue;
      // A new prefix does no harm. An origin without a new name means a new layout, which does.
      const std::string& stored = origin->stored_name;
      if (stored != own->saved->name && differ_only_by_prefix(stored, key)) continue;
      const auto has_followed = [&](const SavedIndex::Node* leaf) {
        const Origin* moved = catalog.origin_of(leaf->name);
        return moved != nullptr && moved->rule == origin->rule;
      };
      if (std::ranges::any_of(state->second, has_followed)) continue;
      pairs_.fault = fmt::format(
          "{} changes {}, but not its flattened optimizer state; let the rule name that too",
          origin->rule, quote(own->name));
      return;
    }
  }

  // Whether a rule has given the state a defect, as one does that reorders parameters. That defect
  // explains the refusal better than a fault from here could.
  bool is_state_unreadable() const {
    bool found = false;
    for (const DictItem& item : *in_file_.state) {
      for_each_child(item.value, [&](const Value&, const Value& part) {
        found = found || (is_tensor(part) && !entry_of(part)->defect().empty());
      });
    }
    return found;
  }

  // Nothing unless the shapes leave one way to deal the model's parameters out to the saved groups.
  std::optional<Positions> positions_by_interleaving() const {
    const std::vector<bool> is_left_out = left_out_as_frozen(target_);
    std::vector<std::size_t> trained;
    for (std::size_t i = 0; i < wanted_.size(); ++i) {
      if (!owner_.tensors[i]) return std::nullopt;
      if (!is_left_out[i] || wanted_.size() == saved_.size()) trained.push_back(i);
    }
    std::ranges::sort(trained, {}, [&](std::size_t i) { return *owner_.tensors[i]; });
    std::vector<const Shape*> shapes;
    for (const std::size_t i : trained)
      shapes.push_back(pairs_.tensors[i] != nullptr ? &shape_of(*pairs_.tensors[i]) : nullptr);
    const auto found = find_only_interleaving(shapes, saved_positions());
    if (!found) return std::nullopt;
    Positions positions(wanted_.size());
    for (std::size_t i = 0; i < trained.size(); ++i) positions[trained[i]] = (*found)[i];
    return positions;
  }

  // The saved model's keys are in no order that means anything, so only the shapes can be evidence.
  void pair_without_saved_order() {
    const bool is_trainers = in_file_.order == kGroupsInModelOrder;
    const auto proven = is_trainers ? positions_by_interleaving() : std::nullopt;
    if (!proven) {
      pair_in_order(false);
      if (pairs_.fault.empty() || !is_trainers) return;
      pairs_.fault +=
          ". The saved shapes do not prove which is which, so load it with its model, and give it "
          "Trainer's two groups: the trainable parameters that get_decay_parameter_names() lists, "
          "and then the others, each in the model's order";
      return;
    }
    pairs_.positions = *proven;
    pairs_.is_by_trainers_rule = has_state_of_one_shape_twice();
    if (group_sizes(optimizer_.at("param_groups")) != group_sizes(in_file_.groups)) return;
    // The target may be the very optimizer that a script of its user's gave Trainer.
    for (std::size_t i = 0; i < wanted_.size(); ++i) {
      const std::size_t position = (*proven)[i].value_or(i);
      if (position == i || saved_[position].group != wanted_[i].group) continue;
      pairs_.fault = fmt::format(
          "{} can only be matched by position, and lists its parameters in another order than its "
          "model. If your own code built the saved optimizer in this very way, load it in a call "
          "of "
          "its own, from the file optimizer.pt. If Trainer built it, give yours the model's order",
          quote(name_));
    }
  }

  void pair_with_nameless() {
    if (!in_file_.order.empty()) return pair_without_saved_order();
    const std::vector<OrderedParameter> parameters = places_of_parameters();
    if (!is_reordered(parameters)) {
      const auto has_place = [](const OrderedParameter& one) { return one.places.has_value(); };
      if (std::ranges::any_of(parameters, has_place))
        return pair_in_order(std::ranges::all_of(parameters, has_place));
      return pair_in_order_unless_reordered();
    }
    const auto positions = find_saved_positions(parameters, saved_positions());
    if (!positions) return is_state_unreadable() ? pair_in_order(false) : refuse_reordered();
    if (std::ranges::is_sorted(*positions)) return pair_in_order(false);
    pairs_.positions.assign(positions->begin(), positions->end());
  }

  void pair_nameless_with_named() {
    // Each model that has the parameters gives them names. Those under which all are found must
    // agree.
    std::set<Positions> complete;
    bool is_in_saved_order = false;
    for (const Value& naming : namings_) {
      const Parameters named = with_names(wanted_, naming.as<List>().at(0));
      Positions positions = by_name(names_of(named));
      if (std::ranges::count(positions, std::optional<std::size_t>()) == 0)
        complete.insert(std::move(positions));
      is_in_saved_order |=
          std::ranges::equal(names_of(named), names_of(saved_), differ_only_by_prefix);
    }
    if (complete.size() == 1) {
      pairs_.positions = *complete.begin();
      return;
    }
    if (complete.empty() && is_in_saved_order) return pair_in_order(true);
    // The target has a state dict of the optimizer, and perhaps the model beside it.
    const Positions in_model = owner_among(name_, saved_, models_.tensors).tensors;
    const bool has_model = std::ranges::count(in_model, std::optional<std::size_t>()) == 0;
    if (has_model && is_reordered(in_both_orders(in_model, models_.tensors, models_.saved)))
      return refuse_reordered();
    pair_in_order(false);
    if (pairs_.fault.empty() && !has_model && has_state_of_one_shape_twice()) {
      pairs_.fault = fmt::format(
          "{} was saved by parameter name, but the target's parameters have no names that match; "
          "put their model into the target too, where `keep` can leave its weights as they are",
          quote(name_));
    }
  }

  // Used when it is not known which tensors are the parameters. Any tensor that has the shape of
  // some saved state may be one, so all of those must be in the saved order.
  void pair_in_order_unless_reordered() {
    std::set<Shape> shapes;
    for (const SavedPosition& position : saved_positions())
      shapes.insert(position.shapes.begin(), position.shapes.end());
    Positions candidates;
    for (std::size_t i = 0; i < models_.tensors.size(); ++i) {
      const SavedIndex::Node* node = models_.tensors[i].saved;
      if (node != nullptr && is_tensor(*node->value) && shapes.contains(shape_of(*node->value)))
        candidates.emplace_back(i);
    }
    const auto parameters = in_both_orders(candidates, models_.tensors, models_.saved);
    is_reordered(parameters) ? refuse_reordered() : pair_in_order(false);
  }

  // Pairs each position with itself. `is_checked` says whether the models have confirmed the order.
  void pair_in_order(bool is_checked) {
    const auto own_sizes = group_sizes(optimizer_.at("param_groups"));
    if (const auto saved_sizes = group_sizes(in_file_.groups); own_sizes != saved_sizes) {
      pairs_.fault = fmt::format(
          "{} can only be matched by position, but its groups have [{}] parameters in the target "
          "and [{}] in the checkpoint",
          quote(name_), fmt::join(own_sizes, ", "), fmt::join(saved_sizes, ", "));
    } else if (are_groups_reordered(optimizer_.at("param_groups"), in_file_.groups)) {
      pairs_.fault = fmt::format(
          "{} can only be matched by position, and its groups' settings show that they are in "
          "another order than in the checkpoint; build them in the saved order",
          quote(name_));
    }
    for (std::size_t i = 0; i < wanted_.size(); ++i) pairs_.positions.emplace_back(i);
    pairs_.is_unchecked = !is_checked;
  }

  void refuse_reordered() {
    pairs_.fault = fmt::format(
        "{} can only be matched by position, and the checkpoint's model has its layers in another "
        "order than the target's; give the optimizer its parameters in the saved order. If it has "
        "them so already, load it in a call of its own, with `select`",
        quote(name_));
  }

  // Their places in both models, from the target's own model or else from a binding's hint.
  std::vector<OrderedParameter> places_of_parameters() const {
    auto parameters = in_both_orders(owner_.tensors, models_.tensors, models_.saved);
    for (const Value& naming : namings_) {
      if (std::ranges::any_of(parameters, [](const auto& one) { return one.places.has_value(); }))
        break;
      parameters = places_in_unloaded_model(naming.as<List>());
    }
    for (std::size_t i = 0; i < wanted_.size(); ++i) {
      parameters[i].group = wanted_[i].group;
      if (pairs_.tensors[i] != nullptr) parameters[i].shape = &shape_of(*pairs_.tensors[i]);
    }
    return parameters;
  }

  // For a model that the binding knows of, but that is not in the target. `naming` is an item of
  // attribute::kParameterNames.
  std::vector<OrderedParameter> places_in_unloaded_model(const List& naming) const {
    std::vector<ModelTensor> in_file;
    for (const SavedIndex::Node& node : models_.saved.nodes()) {
      if (is_tensor(*node.value)) in_file.push_back({node.name, nullptr, &node});
    }
    const Parameters in_model_order = with_names(wanted_, naming.at(1));
    const Positions found = owner_among(name_, in_model_order, in_file).tensors;
    std::vector<ModelTensor> tensors;
    for (std::size_t i = 0; i < found.size(); ++i)
      tensors.push_back(
          {in_model_order[i].name, nullptr, found[i] ? in_file[*found[i]].saved : nullptr});
    const Positions in_target = model_at("", with_names(wanted_, naming.at(0)), tensors).tensors;
    return in_both_orders(in_target, tensors, models_.saved);
  }

  std::vector<SavedPosition> saved_positions() const {
    std::vector<SavedPosition> positions;
    for (const GroupedParameter& parameter : saved_) {
      SavedPosition& position = positions.emplace_back(SavedPosition{parameter.group});
      const auto state = in_file_.state_nodes.find(key_name(parameter.key));
      if (state == in_file_.state_nodes.end()) continue;
      position.has_state = true;
      for (SavedIndex::Node* top : state->second) {
        for (const SavedIndex::Node& node : models_.saved.subtree(*top)) {
          if (is_tensor(*node.value) && !shape_of(*node.value).empty())
            position.shapes.push_back(shape_of(*node.value));
        }
      }
    }
    return positions;
  }

  // If so, two parameters could be swapped, and no shape would show it.
  bool has_state_of_one_shape_twice() const {
    std::set<std::vector<Shape>> seen;
    return std::ranges::any_of(saved_positions(), [&](const SavedPosition& position) {
      return position.has_state && !seen.insert(position.shapes).second;
    });
  }

  const TargetOptimizer& target_;
  const std::string& name_;
  const Dict& optimizer_;
  const OptimizerInFile& in_file_;
  const ModelEvidence& models_;
  const Parameters& wanted_;
  const Parameters& saved_;
  const OwningModel owner_;
  // The hint attribute::kParameterNames.
  List namings_;
  ParameterPairs pairs_;
};

}  // namespace

std::vector<bool> listed_parameters(const Value* hint, std::size_t count) {
  std::vector<bool> is_listed(count);
  if (hint == nullptr) return is_listed;
  for (const Value& position : hint->as<List>()) is_listed.at(position.as<std::int64_t>()) = true;
  return is_listed;
}

std::vector<bool> left_out_as_frozen(const TargetOptimizer& optimizer) {
  const Value* frozen = std::as_const(*optimizer.dict).attributes().find(attribute::kFrozen);
  return listed_parameters(optimizer.in_file.order.empty() ? nullptr : frozen,
                           optimizer.parameters.size());
}

ParameterPairs pair_parameters(const TargetOptimizer& optimizer, const ModelEvidence& models) {
  return ParameterPairer(optimizer, models).run();
}

}  // namespace shardwright
