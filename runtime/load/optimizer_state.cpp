#include "runtime/load/optimizer_state.h"

#include "runtime/match/components.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

bool is_hyperparameter(const std::string& name) {
  const std::vector<std::string_view> components = components_of(name);
  return components.size() >= 3 && components[components.size() - 3] == "param_groups" &&
         components.back() != "params" && components.back() != "param_names";
}

void add_hyperparameters(const std::string& name, const Value& node, Dict& found) {
  if (is_hyperparameter(name)) {
    found[name] = node;
    return;
  }
  for_each_child(node, [&](const Value& key, const Value& child) {
    add_hyperparameters(child_name(name, key), child, found);
  });
}

}  // namespace

std::vector<std::string> describe_changed_hyperparameters(const std::string& name, const Value& old,
                                                          const Value& now) {
  Dict before;
  add_hyperparameters(name, old, before);
  if (before.empty()) return {};
  Dict after;
  add_hyperparameters(name, now, after);
  std::vector<std::string> changes;
  for (const DictItem& item : before) {
    const Value* saved = after.find(item.key);
    if (saved != nullptr && *saved == item.value) continue;
    changes.push_back(
        fmt::format("{} was {} and is now {}, as in the checkpoint; `keep` prevents that",
                    printable(key_name(item.key)), repr(item.value),
                    saved != nullptr ? repr(*saved) : "unset"));
  }
  return changes;
}

}  // namespace shardwright
