#include <algorithm>
#include <array>
#include <utility>

#include "runtime/names/policy/rule.h"
#include "shard/fail.h"
#include "shard/show.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

struct RuleKind {
  std::string_view name;
  ParseRule* parse;
  bool has_inverse = true;
};

constexpr std::array kRules{
    RuleKind{"unwrap", parse_unwrap, false},
    RuleKind{"strip_prefix", parse_strip_prefix},
    RuleKind{"add_prefix", parse_add_prefix},
    RuleKind{"rename", parse_rename},
    RuleKind{"renumber", parse_renumber},
    RuleKind{"drop", parse_drop, false},
    RuleKind{"cast", parse_cast, false},
    RuleKind{"tie", parse_tie},
    RuleKind{"expect", parse_expect},
    RuleKind{"transpose", parse_transpose},
    RuleKind{"permute", parse_permute},
    RuleKind{"reshape", parse_reshape},
    RuleKind{"rotary", parse_rotary},
    RuleKind{"slice", parse_slice, false},
    RuleKind{"pad", parse_pad},
    RuleKind{"trim", parse_trim},
    RuleKind{"concat", parse_concat},
    RuleKind{"split", parse_split},
    RuleKind{"stack", parse_stack},
    RuleKind{"unstack", parse_unstack},
    RuleKind{"join", parse_join},
};

std::vector<std::string_view> available_rules() {
  std::vector<std::string_view> names{"include"};
  for (const RuleKind& kind : kRules) names.push_back(kind.name);
  return names;
}

const RuleKind* kind_of(const Setting& argument) {
  const auto* kind = std::ranges::find(kRules, argument.key, &RuleKind::name);
  return kind == kRules.end() ? nullptr : kind;
}

Step make_step(const Setting& argument) {
  const RuleKind* kind = kind_of(argument);
  if (kind == nullptr) {
    const bool lacks_space = argument.key.find(':') != std::string::npos;
    argument.reject(fmt::format(
        "unknown rule \"{}\"; {}", show_name(argument.key),
        lacks_space ? "put a space after the colon" : suggest(argument.key, available_rules())));
  }
  Step step;
  step.options = {argument.key, argument.place()};
  step.forward = kind->parse(argument, false);
  try {
    if (!kind->has_inverse)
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
  step.confine(item);
  return step;
}

void Step::confine(const Setting& item) {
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
  return {options, backward, forward, "", lets};
}

void needs_to_run_backwards(const Setting& argument, std::string_view key) {
  if (argument.find(key) == nullptr)
    argument.reject(
        fmt::format("the inverse of {} needs its key {}", quote(argument.key), quote(key)));
}

}  // namespace shardwright
