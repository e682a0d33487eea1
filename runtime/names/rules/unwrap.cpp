#include <algorithm>

#include "runtime/names/match/wrappers.h"
#include "runtime/names/rules/rule.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Certain wrappers go wherever they stand. A `module` may be a real child, so it goes only if all
// the tensors of some container start with it. run() counts those for each container, and then
// renames.
class Unwrapper {
 public:
  explicit Unwrapper(Scope& scope) : scope_(scope) {}

  void run() {
    for (const Leaf* leaf : scope_.leaves()) {
      // An averaged model's `module` is a real child, even where its counter is a plain number.
      if (!contains_tensor(*leaf->value) && last_component(leaf->name) != "n_averaged") continue;
      for_each_dict(*leaf, [&](std::string_view dict) {
        const int count = leading_modules(relative_name(leaf->name, dict));
        int& shared = shared_.try_emplace(dict, count).first->second;
        shared = std::min(shared, count);
      });
    }
    unwrap_parameter_lists();
    std::vector<ModuleRun> runs;
    for (Leaf* leaf : scope_.leaves()) {
      const std::string_view name = scope_.name(*leaf);
      runs.clear();
      for_each_dict(*leaf, [&](std::string_view dict) {
        const auto found = shared_.find(dict);
        if (found == shared_.end() || found->second == 0) return;
        runs.push_back({name.size() - relative_name(leaf->name, dict).size(), found->second});
      });
      scope_.rename(*leaf, without_wrappers(name, runs));
    }
  }

 private:
  // Visits the names of the containers around a leaf within the scope, and of the scope itself,
  // which may be just a prefix of flat keys.
  template <class Visit>
  void for_each_dict(const Leaf& leaf, const Visit& visit) const {
    for (const TreeNode* branch = leaf.parent;
         branch != nullptr && branch->name.size() > scope_.under().size();
         branch = branch->parent) {
      visit(branch->name);
    }
    visit(scope_.under());
  }

  // An optimizer's groups name the parameters that key its state, and the two must stay in step.
  void unwrap_parameter_lists() {
    std::unordered_map<const TreeNode*, std::vector<std::string*>> listed;
    for (Leaf* leaf : scope_.leaves()) {
      const TreeNode* optimizer = leaf->listing_optimizer;
      if (optimizer == nullptr || !is_under(optimizer->name, scope_.under())) continue;
      for (Value& item : leaf->value->as<List>()) {
        if (auto* name = item.get_if<std::string>()) listed[optimizer].push_back(name);
      }
    }
    for (const auto& [optimizer, names] : listed) {
      int modules = leading_modules(*names[0]);
      for (const std::string* name : names) modules = std::min(modules, leading_modules(*name));
      const auto state = shared_.find(join_name(optimizer->name, "state"));
      if (state != shared_.end() && !is_keyed_by_position(*optimizer)) {
        modules = state->second = std::min(modules, state->second);
      }
      for (std::string* name : names) *name = without_wrappers(*name, {{0, modules}});
    }
  }

  static bool is_keyed_by_position(const TreeNode& optimizer) {
    const Value* state = optimizer.value->as<Dict>().find("state");
    const Dict* dict = state != nullptr ? state->get_if<Dict>() : nullptr;
    return dict == nullptr || std::all_of(dict->begin(), dict->end(), [](const DictItem& item) {
             return is_number(key_name(item.key));
           });
  }

  Scope& scope_;
  // By a container's name, how many leading `module`s all its tensors share.
  std::unordered_map<std::string_view, int> shared_;
};

}  // namespace

// unwrap
RulePtr parse_unwrap(const Setting& argument, bool /*backwards*/) {
  // YAML wants a value, or at least a colon, once `under` follows.
  if (argument.kind != Setting::Kind::nothing && argument.scalar != "true") {
    argument.expected("no value (`under` goes below it, equally indented)");
  }
  return rule_from([](Scope& scope) { Unwrapper(scope).run(); });
}

}  // namespace shardwright
