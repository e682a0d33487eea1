
#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "runtime/names/rewrite/optimizer_state.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// For state that is keyed by position: says what the rule does that would give some state to the
// wrong parameter, or nothing.
//
// Positions do not tell whose state is whose, so this goes by shapes. A dropped tensor is surely a
// parameter if too few of its shape remain for the state. A tensor that takes the name of another
// has changed the order.
std::string find_disorder(const OptimizerLeaves& optimizer, const TreeOptimizers& found,
                          const Catalog& catalog) {
  std::map<Shape, std::int64_t> lacking;
  for (const auto& item : optimizer.state) {
    const Shape* largest = nullptr;
    for (const Leaf* leaf : item.second) {
      if (leaf->dropped || !is_tensor(*leaf->value)) continue;
      const Shape& shape = shape_of(*leaf->value);
      if (!shape.empty() && (largest == nullptr || numel(shape) > numel(*largest)))
        largest = &shape;
    }
    if (largest != nullptr) ++lacking[*largest];
  }
  const auto stored_name = [&](const std::string& name) -> const std::string& {
    const Origin* origin = catalog.origin_of(name);
    return origin == nullptr ? name : origin->stored_name;
  };
  Leaves candidates;
  std::unordered_map<std::string_view, const Leaf*> first_holders;
  for (Leaf* leaf : found.tensors) {
    const auto count = lacking.find(shape_of(*leaf->value));
    if (count == lacking.end()) continue;
    if (!leaf->dropped) --count->second;
    candidates.push_back(leaf);
    first_holders.emplace(stored_name(leaf->name), leaf);
  }
  for (const Leaf* leaf : candidates) {
    if (leaf->dropped && lacking[shape_of(*leaf->value)] > 0) return "drops " + quote(leaf->name);
    const auto holder = first_holders.find(leaf->new_name);
    if (leaf->moves() && holder != first_holders.end() && holder->second != leaf)
      return fmt::format("moves {} to the place of {}", quote(leaf->name), quote(leaf->new_name));
  }
  return {};
}

// A parameter's name within its model once the rule has run, or nothing if it is dropped. `owner`
// is its leaf, `prefix` the model's name, and `name` what the optimizer called it before.
std::optional<std::string> name_after(const Leaf& owner, const std::string& prefix,
                                      const std::string& name, bool optimizer_moves) {
  if (owner.dropped) return std::nullopt;
  const std::string& moved = owner.new_name;
  const std::string_view own = relative_name(owner.name, prefix);
  const bool stays_in_model = is_below(moved, prefix) && !(prefix.empty() && optimizer_moves);
  if (owner.moves() && stays_in_model) return std::string(relative_name(moved, prefix));
  if (!owner.moves() || moved == own || ends_in(moved, own) || prefix.empty()) return name;
  // The model has a new name too, which is taken to have as many components as the old.
  std::size_t start = 0;
  for (std::size_t left = components_of(prefix).size(); left > 0; --left)
    start = std::max(start, moved.find('.', start) + 1);
  return moved.substr(start);
}

// Marks the state of one optimizer whose parameters have names.
class RenameFollower {
 public:
  RenameFollower(OptimizerLeaves& optimizer, const TreeOptimizers& found, const std::string& rule)
      : optimizer_(optimizer), found_(found), rule_(rule) {}

  void run() {
    // The rule may move the optimizer as a whole, and its first list of parameters shows where to.
    // If the rule drops that list or takes the optimizer apart, there is nothing to keep in step.
    const Leaf& anchor = *optimizer_.lists[0][0];
    const std::string_view tail = relative_name(anchor.name, optimizer_.node->name);
    std::string_view place = anchor.final_name();
    if (anchor.dropped || (place != tail && !ends_in(place, tail))) return;
    place.remove_suffix(std::min(place.size(), tail.size() + 1));
    moves_ = place != optimizer_.node->name;
    state_path_ = join_name(place, "state");
    models_ = find_owners(optimizer_.parameters, found_.tensor_names);

    // For each group, its new "params" and "param_names".
    std::vector<std::array<List, 2>> lists(optimizer_.lists.size());
    for (std::size_t i = 0; i < optimizer_.parameters.size(); ++i) {
      const GroupedParameter& parameter = optimizer_.parameters[i];
      const std::optional<std::string> name = follow(i);
      if (!name) continue;
      lists[parameter.group][0].push_back(parameter.key.is<std::string>() ? Value(*name)
                                                                          : parameter.key);
      lists[parameter.group][1].emplace_back(*name);
    }
    for (std::size_t group = 0; group < lists.size(); ++group) {
      for (const Leaf* list : optimizer_.lists[group])
        *list->value = lists[group][list->own_name() == "params" ? 0 : 1];
    }
    if (!defect_.empty()) optimizer_.make_unreadable(fmt::format("{}: {}", rule_, defect_));
  }

 private:
  // Marks one parameter's state, and returns its new name, or nothing if it is dropped. If the rule
  // has renamed the state itself, that wins. Otherwise the state follows the model.
  std::optional<std::string> follow(std::size_t number) {
    const GroupedParameter& parameter = optimizer_.parameters[number];
    const std::string key = key_name(parameter.key);
    const Leaves& leaves = optimizer_.state[key];
    const std::string old_path = join_name(join_name(optimizer_.node->name, "state"), key);
    const bool is_key = parameter.key.is<std::string>();
    if (auto given = is_key ? key_by_rule(leaves, old_path) : std::nullopt; given && given != key)
      return given;

    const std::optional<std::string> name = name_by_owner(number);
    if (name && is_below(*name, key))
      defect_ = fmt::format("the state of {} cannot move below its own name", quote(key));
    for (Leaf* leaf : leaves) {
      if (!name) {
        leaf->dropped = true;
        leaf->new_name.clear();
      } else if (is_key && *name != key && !leaf->dropped) {
        leaf->new_name = join_name(state_path_, *name) + leaf->name.substr(old_path.size());
        leaf->rule = &rule_;
      }
    }
    return name;
  }

  // The key under which the rule itself leaves a parameter's state.
  std::optional<std::string> key_by_rule(const Leaves& leaves, const std::string& old_path) const {
    if (leaves.empty()) return std::nullopt;
    const std::string_view tail = std::string_view(leaves[0]->name).substr(old_path.size());
    std::string_view path = leaves[0]->final_name();
    if (!path.ends_with(tail)) return std::nullopt;
    path.remove_suffix(tail.size());
    if (!is_below(path, state_path_)) return std::nullopt;
    return std::string(relative_name(path, state_path_));
  }

  // The new name that the models which have the parameter agree on.
  std::optional<std::string> name_by_owner(std::size_t number) {
    const std::string& name = optimizer_.parameters[number].name;
    std::vector<std::optional<std::string>> names;
    for (const OwningModel& model : models_) {
      if (const auto tensor = model.tensors[number])
        names.push_back(name_after(*found_.tensors[*tensor], model.prefix, name, moves_));
    }
    if (names.empty()) return name;
    // What is dropped from only one of the models, as from a moving average, is still in the other.
    std::erase(names, std::nullopt);
    if (names.empty()) return std::nullopt;
    if (std::ranges::count(names, names[0]) == std::ssize(names)) return names[0];
    defect_ = fmt::format(
        "several models have a parameter {}, and the rule treats them differently, so its state "
        "cannot tell which to follow; let the rule name the state too",
        quote(name));
    return name;
  }

  OptimizerLeaves& optimizer_;
  const TreeOptimizers& found_;
  const std::string& rule_;
  bool moves_ = false;
  std::string state_path_;
  std::vector<OwningModel> models_;
  std::string defect_;
};

}  // namespace

void follow_parameters(FlatTree& tree, const Catalog& catalog, const std::string& rule) {
  TreeOptimizers found(tree);
  for (OptimizerLeaves& optimizer : found.optimizers) {
    if (all_have_names(optimizer.parameters)) {
      RenameFollower(optimizer, found, rule).run();
    } else if (const std::string what = find_disorder(optimizer, found, catalog); !what.empty()) {
      optimizer.make_unreadable(
          fmt::format("{}: {}, which optimizer state that is keyed by position cannot "
                      "follow; drop that state, or leave it out of the target",
                      rule, what));
    }
  }
}

}  // namespace shardwright
