#include <algorithm>
#include <utility>

#include "runtime/names/policy/policy_rules.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

std::vector<std::string_view> available_rules() {
  std::vector<std::string_view> names{"include"};
  for (const RuleKind& kind : rule_table()) names.push_back(kind.name);
  return names;
}

const RuleKind* kind_of(const Setting& argument) {
  const auto kind = std::ranges::find(rule_table(), argument.key, &RuleKind::name);
  return kind == rule_table().end() ? nullptr : &*kind;
}

Step make_step(const Setting& argument) {
  const RuleKind* kind = kind_of(argument);
  if (kind == nullptr) argument.reject_key("rule", available_rules());
  Step step;
  step.options = {argument.key, argument.place()};
  step.effect = kind->effect;
  step.forward = kind->parse(argument, false);
  // A rule without an inverse is an error only if the policy is ever reversed.
  try {
    if (kind->inverse == Inverse::none)
      argument.reject(quote(argument.key) + " loses something, and has no inverse");
    step.backward = kind->parse(argument, true);
  } catch (const PolicyError& error) {
    step.irreversible = fmt::format(
        "the policy cannot run backwards: {}. With `only: forward`, the way back skips a rule",
        error.what());
  }
  return step;
}

}  // namespace

Step Step::parse(const Setting& item) {
  // A rule without a value, such as `- unwrap`.
  if (item.kind == Setting::Kind::scalar) {
    return make_step({Setting::Kind::nothing, item.origin, item.line, item.scalar});
  }
  if (item.kind != Setting::Kind::mapping) item.expected("rules such as `- drop: \"*.bias\"`");
  const Setting* argument = nullptr;
  for (const Setting& child : item.children) {
    if (kind_of(child) == nullptr) continue;
    if (argument != nullptr) {
      child.reject(fmt::format("{} and {} are two rules; start each with \"- \"",
                               quote(argument->key), quote(child.key)));
    }
    argument = &child;
  }
  std::vector<std::string_view> keys = available_rules();
  keys.insert(keys.end(), {"under", "optional", "only"});
  item.allow_keys(keys);
  if (argument == nullptr) {
    item.reject("this item names no rule; `under` and `optional` go below theirs, without \"- \"");
  }
  Step step = make_step(*argument);
  step.take_options(item);
  return step;
}

void Step::take_options(const Setting& item) {
  if (const Setting* under = item.find("under"))
    options.under = options.under.empty() ? under->name() : join_name(under->name(), options.under);
  if (const Setting* optional = item.find("optional")) options.optional |= optional->flag();
  if (const Setting* only = item.find("only")) {
    backward =
        only->one_of({"forward", "reverse"}) == 0 ? nullptr : std::exchange(forward, nullptr);
    irreversible.clear();
  }
}

Step Step::reversed() const {
  if (!irreversible.empty()) throw PolicyError(irreversible);
  return {options, backward, forward, "", lets, shipped, effect};
}

}  // namespace shardwright
