#include "runtime/names/rules/rule.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

// tie: {from: PATTERN, to: NAME, if_missing: false}
//
// Its inverse drops the second name, which must hold the same values.
RulePtr parse_tie(const Setting& argument, bool backwards) {
  argument.allow_keys({"from", "to", "if_missing"});
  const Setting* flag = argument.find("if_missing");
  const bool only_if_missing = flag != nullptr && flag->flag();
  const Pattern from(argument.at("from"));
  return rule_from([=, sources = PatternList::required(argument.at("from")),
                    to = NameTemplate(argument.at("to"), from)](Scope& scope) {
    std::unordered_map<std::string_view, Leaf*> by_name;
    for (Leaf* leaf : scope.leaves()) by_name.emplace(scope.name(*leaf), leaf);
    for (Leaf* source : scope.matching(sources, "tensor", is_tensor)) {
      const std::string name = to.fill(from.capture(scope.name(*source)).value());
      const auto found = by_name.find(name);
      if (found == by_name.end()) {
        if (!backwards) scope.add_alias(*source, name);
        continue;
      }
      Leaf& copy = *found->second;
      if (only_if_missing || &copy == source) continue;
      if (!is_tensor(*copy.value)) scope.reject(quote(copy.name) + " is no tensor");
      scope.require_equal(entry_of(*source->value), entry_of(*copy.value),
                          fmt::format("{} and {} differ, so they cannot be one tensor",
                                      quote(source->name), quote(copy.name)));
      *copy.value = *source->value;
      copy.dropped = backwards;
    }
  });
}

}  // namespace shardwright
