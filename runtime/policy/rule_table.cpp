#include <algorithm>
#include <array>

#include "runtime/match/show.h"
#include "runtime/policy/rule.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

struct RuleKind {
  std::string_view name;
  RulePtr (*parse)(const Setting& argument);  // Null for a name that is only reserved.
};

constexpr std::array kRules{
    RuleKind{"unwrap", parse_unwrap},
    RuleKind{"strip_prefix", parse_strip_prefix},
    RuleKind{"add_prefix", parse_add_prefix},
    RuleKind{"rename", parse_rename},
    RuleKind{"drop", parse_drop},
    RuleKind{"cast", parse_cast},
    RuleKind{"transpose", nullptr},
    RuleKind{"concat", nullptr},
};

std::vector<std::string_view> available_rules() {
  std::vector<std::string_view> names;
  for (const RuleKind& kind : kRules) {
    if (kind.parse != nullptr) names.push_back(kind.name);
  }
  return names;
}

const RuleKind* kind_of(const Setting& argument) {
  const auto* kind = std::find_if(kRules.begin(), kRules.end(),
                                  [&](const RuleKind& one) { return one.name == argument.key; });
  if (kind == kRules.end()) return nullptr;
  if (kind->parse == nullptr) {
    argument.reject(fmt::format("the rule {} is not available in this version", quote(kind->name)));
  }
  return kind;
}

Step make_step(const Setting& argument) {
  const RuleKind* kind = kind_of(argument);
  if (kind == nullptr) {
    const bool lacks_space = argument.key.find(':') != std::string::npos;
    argument.reject(fmt::format(
        "unknown rule \"{}\"; {}", show_name(argument.key),
        lacks_space ? "put a space after the colon" : suggest(argument.key, available_rules())));
  }
  return {{argument.key, argument.place()}, kind->parse(argument)};
}

}  // namespace

Step Step::parse(const Setting& item) {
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
  keys.insert(keys.end(), {"under", "optional"});
  item.allow_keys(keys);
  if (argument == nullptr) {
    item.reject("this item names no rule; `under` and `optional` go below theirs, without \"- \"");
  }
  Step step = make_step(*argument);
  if (const Setting* under = item.find("under")) step.options.under = under->name();
  if (const Setting* optional = item.find("optional")) step.options.optional = optional->flag();
  return step;
}

}  // namespace shardwright
