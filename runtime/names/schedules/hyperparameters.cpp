#include "runtime/names/schedules/schedules.h"

#include "runtime/names/optimizer/optimizer.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

void add_hyperparameters(const std::string& name, const Value& node, Dict& found) {
  if (is_hyperparameter(name)) {
    found[name] = node;
    return;
  }
  for_each_child(node, [&](const Value& key, const Value& child) {
    add_hyperparameters(child_name(name, key), child, found);
  });
}

// An option that is newer than the checkpoint is absent there, and off by default.
bool is_same_setting(const Value& own, const Value* saved) {
  if (saved == nullptr) return own.is<None>() || own == Value(false);
  // Some formats give a tuple back as a list.
  if (sequence_in(own) != nullptr && sequence_in(*saved) != nullptr)
    return *sequence_in(own) == *sequence_in(*saved);
  return own == *saved;
}

// Whether a scheduler explains why a setting differs. A scheduler notes a group's first rate as
// "initial_lr", so that is what shows whether the schedule is the same. Those that cycle the
// momentum too note "max_momentum".
bool is_up_to_schedule(const std::string& name, const Dict& before, const Dict& after,
                       const Schedules& schedules, const PolicyRules& policy) {
  const auto sibling = [&](std::string_view key) { return join_name(parent_name(name), key); };
  const std::string_view key = last_component(name);
  if (key == "momentum" || key == "betas") return after.contains(sibling("max_momentum"));
  if (key == "initial_lr" || key == "max_lr" || key == "min_lr")
    return policy.keeps(sibling("lr")) || policy.keeps(sibling("initial_lr"));
  if (key != "lr" || schedules.was_set_by_hand(before.at(name))) return false;
  const Value* first_rate = after.find(sibling("initial_lr"));
  if (first_rate == nullptr) return schedules.has_scheduler();
  // The target's scheduler may be made after the load.
  return before.contains(sibling("initial_lr")) || *first_rate == before.at(name);
}

}  // namespace

std::vector<std::string> describe_changed_hyperparameters(const std::string& name, const Value& old,
                                                          const Value& now,
                                                          const Schedules& schedules,
                                                          const PolicyRules& policy) {
  Dict before;
  add_hyperparameters(name, old, before);
  if (before.empty()) return {};
  Dict after;
  add_hyperparameters(name, now, after);
  std::vector<std::string> changes;
  for (const DictItem& item : before) {
    const Value* saved = after.find(item.key);
    if (is_same_setting(item.value, saved) ||
        is_up_to_schedule(key_name(item.key), before, after, schedules, policy)) {
      continue;
    }
    changes.push_back(
        fmt::format("{} was {} and is now {}, as in the checkpoint; `keep` prevents that",
                    printable(key_name(item.key)), repr(item.value),
                    saved != nullptr ? repr(*saved) : "unset"));
  }
  return changes;
}

}  // namespace shardwright
