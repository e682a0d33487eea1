// A policy's checks that a checkpoint is of the kind that it was written for.
#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/names/rules/each_tensor.h"
#include "shard/caller.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

RulePtr parse_expected_text(const Setting& argument) {
  argument.allow_keys({"text", "is", "unless"});
  std::vector<std::string> choices;
  for (const Setting& choice : argument.at("is").one_or_more()) choices.push_back(choice.text());
  if (choices.empty()) argument.at("is").expected("a text, or a list of them");
  const Setting* unless = argument.find("unless");
  std::optional<Expression> waiver;
  std::string way_round;
  if (unless != nullptr) {
    Setting number = *unless;
    number.scalar = unless->text() + " or 0";
    waiver.emplace(number);
    way_round = unless->text();
  }
  return rule_from([=, name = argument.at("text").text()](Scope& scope) {
    if (scope.numbers(waiver, 0) != 0) return;
    const std::optional<std::string> found = scope.numbers.text(name);
    if (!found || std::ranges::count(choices, *found) > 0) return;
    std::string why = fmt::format("{} is {:.80} in config.json, but the policy is for {}",
                                  quote(name), quote(*found), fmt::join(choices, ", "));
    if (waiver) {
      why += fmt::format(
          ". Take the policy for this model, or if you know that this one fits it, set {}=1 {}",
          way_round, for_caller({"with --set", "under `let`", "with Policy::with_number()"}));
    }
    scope.reject(why);
  });
}

}  // namespace

// expect: {none: PATTERNS}, {number: N, is: N}, {text: NAME, is: TEXTS, unless: NAME} or
// {match: PATTERNS, shape: [N...]}
//
// It changes nothing, and so is its own inverse.
RulePtr parse_expect(const Setting& argument, bool /*backwards*/) {
  if (const Setting* none = argument.find("none")) {
    argument.allow_keys({"none"});
    return rule_from([patterns = PatternList::required(*none)](Scope& scope) {
      Leaves found = scope.leaves();
      std::erase_if(found, [&](const Leaf* leaf) { return !patterns.matches(scope.name(*leaf)); });
      if (found.empty()) return;
      scope.reject("the policy does not handle:" + list_names(found, scope.under()) +
                   (scope.advice().empty() ? "" : "\n" + scope.advice()));
    });
  }
  if (argument.find("text") != nullptr) return parse_expected_text(argument);
  if (const auto number = Expression::find(argument, "number")) {
    argument.allow_keys({"number", "is"});
    return rule_from([number = *number, wanted = Expression(argument.at("is"))](Scope& scope) {
      if (scope.numbers(number) == scope.numbers(wanted)) return;
      scope.reject(fmt::format("{} is {}, but the policy is for {}", quote(number.text()),
                               scope.numbers(number), scope.numbers(wanted)));
    });
  }
  argument.allow_keys({"match", "shape", "none", "number", "text"});
  return rule_from([patterns = PatternList::required(argument.at("match")),
                    shape = Expression::list(argument.at("shape"))](Scope& scope) {
    for (const Leaf* leaf : scope.matching(patterns, "tensor", is_tensor)) try {
        require_shape(*leaf->value->as<StoredTensor>().entry(), scope.numbers(shape));
      } catch (const UsageError& error) {
        std::string sizes;
        for (const Expression& size : shape) sizes += (sizes.empty() ? "" : ", ") + size.text();
        scope.reject(fmt::format("{}: {}, which is [{}]", quote(leaf->name), error.what(), sizes));
      }
  });
}

}  // namespace shardwright
