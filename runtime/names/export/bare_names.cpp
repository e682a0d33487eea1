#include "runtime/names/export/export.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "runtime/names/match/wrappers.h"
#include "runtime/names/optimizer/optimizer.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// `name` without its certain wrappers, and without its first `modules` leading `module`s.
std::string bare_name(std::string_view name, int modules) {
  return without_wrappers(name, {{0, modules}});
}

using NewName = std::function<std::string(const std::string&)>;

// Renames the text keys of `dict`, and keeps their order. Returns false, with nothing changed, if
// no key would change or two would become one.
bool rename_keys(Dict& dict, const NewName& new_name) {
  const auto new_key = [&](const Value& key) {
    return key.is<std::string>() ? Value(new_name(key.as<std::string>())) : key;
  };
  if (std::ranges::all_of(dict, [&](const auto& item) { return new_key(item.key) == item.key; }))
    return false;
  Dict renamed;
  std::vector<Value*> places;
  for (const DictItem& item : dict) places.push_back(&renamed[new_key(item.key)]);
  if (renamed.size() != dict.size()) return false;
  auto place = places.begin();
  for (DictItem& item : dict) **place++ = std::move(item.value);
  renamed.set_kind(dict.kind());
  if (!std::as_const(dict).attributes().empty()) renamed.attributes() = dict.attributes();
  dict = std::move(renamed);
  return true;
}

// Models come first, so that each optimizer can then rename its parameters as their model did.
class WrapperRemover {
 public:
  bool run(Value& root) {
    visit(root);
    for (Dict* optimizer : optimizers_) unwrap_optimizer(*optimizer);
    return has_changed_;
  }

 private:
  void visit(Value& node) {
    if (node.is<Object>()) return;  // Its class decides what its keys mean.
    if (auto* dict = node.get_if<Dict>()) {
      if (is_optimizer(*dict)) return optimizers_.push_back(dict);
      unwrap_model(*dict);
    }
    for_each_child(node, [&](const Value&, Value& child) {
      if (!is_tensor(child)) visit(child);
    });
  }

  void unwrap_model(Dict& state) {
    std::vector<std::string> names;
    int modules = std::numeric_limits<int>::max();
    for (const auto& [key, value] : state) {
      // An averaged model's `module` is a real child, even where its counter is a plain number.
      if (!is_tensor(value) && key != Value("n_averaged")) continue;
      names.push_back(key_name(key));
      modules = std::min(modules, leading_modules(names.back()));
    }
    if (names.empty()) return;
    const bool is_renamed =
        rename_keys(state, [&](const std::string& name) { return bare_name(name, modules); });
    for (const std::string& name : names) {
      int& known = modules_of_[bare_name(name, 0)];
      known = std::max(known, is_renamed ? modules : 0);
    }
    if (!is_renamed) return;
    has_changed_ = true;
    if (std::as_const(state).attributes().contains(kMetadataAttribute))
      unwrap_metadata(state.attributes().at(kMetadataAttribute), modules);
  }

  // The metadata is keyed by the paths of modules. A wrapper and its child get the same path, and
  // the child's entry wins, since it comes later.
  static void unwrap_metadata(Value& metadata, int modules) {
    if (!metadata.is<Dict>()) return;
    Dict bare;
    bare.set_kind(metadata.as<Dict>().kind());
    for (auto& [path, entry] : metadata.as<Dict>()) {
      std::string name = bare_name(join_name(key_name(path), ""), modules);
      if (!name.empty()) name.pop_back();
      bare[name] = std::move(entry);
    }
    metadata = std::move(bare);
  }

  void unwrap_optimizer(Dict& optimizer) {
    std::vector<std::string*> listed;
    for_each_child(optimizer.at("param_groups"), [&](const Value&, Value& group) {
      for_each_child(group, [&](const Value& key, Value& parameters) {
        if (!lists_parameters(key)) return;
        for_each_child(parameters, [&](const Value&, Value& name) {
          if (name.is<std::string>()) listed.push_back(name.get_if<std::string>());
        });
      });
    });
    int shared = listed.empty() ? 0 : std::numeric_limits<int>::max();
    for (const std::string* name : listed) shared = std::min(shared, leading_modules(*name));
    // A parameter's name follows its model's, if that is in the tree.
    const auto new_name = [&](const std::string& name) {
      const auto known = modules_of_.find(bare_name(name, 0));
      return bare_name(name, known != modules_of_.end() ? known->second : shared);
    };
    if (auto* state = optimizer.at("state").get_if<Dict>())
      has_changed_ = rename_keys(*state, new_name) || has_changed_;
    for (std::string* name : listed) {
      const std::string before = std::exchange(*name, new_name(*name));
      has_changed_ = has_changed_ || before != *name;
    }
  }

  std::vector<Dict*> optimizers_;
  // By a model's key without certain wrappers, how many leading `module`s it has lost.
  std::unordered_map<std::string, int> modules_of_;
  bool has_changed_ = false;
};

// A quick test, which spares nearly every state the real work. Every wrapper's name ends in one of
// these two ways.
bool mentions_wrapper(const Value& node) {
  const auto is_wrapped = [](const Value& name) {
    const auto* text = name.get_if<std::string>();
    return text != nullptr &&
           (text->find("module.") != text->npos || text->find("_orig_mod.") != text->npos);
  };
  bool found = is_wrapped(node);
  for_each_child(node, [&](const Value& key, const Value& child) {
    found = found || is_wrapped(key) || (!is_tensor(child) && mentions_wrapper(child));
  });
  return found;
}

}  // namespace

bool remove_wrappers(Value& root) { return mentions_wrapper(root) && WrapperRemover().run(root); }

bool has_wrappers(const Value& root) {
  if (!mentions_wrapper(root)) return false;
  Value trial = root;
  return WrapperRemover().run(trial);
}

}  // namespace shardwright
