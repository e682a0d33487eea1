// A policy's checks that a checkpoint is of the kind that it was written for.
#include "runtime/names/rules/each_tensor.h"
#include "shard/fail.h"

namespace shardwright {

// expect: {none: PATTERNS}, {number: N, is: N} or {match: PATTERNS, shape: [N...]}
//
// It changes nothing, and so is its own inverse.
RulePtr parse_expect(const Setting& argument, bool /*backwards*/) {
  if (const Setting* none = argument.find("none")) {
    argument.allow_keys({"none"});
    return rule_from([patterns = PatternList::required(*none)](Scope& scope) {
      Leaves found = scope.leaves();
      std::erase_if(found, [&](const Leaf* leaf) { return !patterns.matches(scope.name(*leaf)); });
      if (!found.empty())
        scope.reject("the policy does not handle:" + list_names(found, scope.under()));
    });
  }
  if (const auto number = Expression::find(argument, "number")) {
    argument.allow_keys({"number", "is"});
    return rule_from([number = *number, wanted = Expression(argument.at("is"))](Scope& scope) {
      if (scope.numbers(number) == scope.numbers(wanted)) return;
      scope.reject(fmt::format("{} is {}, but the policy is for {}", quote(number.text()),
                               scope.numbers(number), scope.numbers(wanted)));
    });
  }
  argument.allow_keys({"match", "shape", "none", "number"});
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
