#include "runtime/names/rules/rule.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

// tie: {from: PATTERN, to: NAME, if_missing: false, for_each: PATTERN}
//
// Its inverse drops the second name, which must hold the same values.
RulePtr parse_tie(const Setting& argument, bool backwards) {
  argument.allow_keys({"from", "to", "if_missing", "for_each"});
  const Setting* flag = argument.find("if_missing");
  const bool only_if_missing = flag != nullptr && flag->flag();
  // With `for_each` there is one source, and the names that this matches say which names it gets.
  const Setting* each = argument.find("for_each");
  const Setting& naming = each != nullptr ? *each : argument.at("from");
  const Pattern from(naming);
  if (each != nullptr && !Pattern(argument.at("from")).wildcards().empty())
    argument.at("from").expected("one name without wildcards, since there is `for_each`");
  return rule_from([=, has_one_source = each != nullptr,
                    sources = PatternList::required(argument.at("from")),
                    namers = PatternList::required(naming),
                    to = NameTemplate(argument.at("to"), from)](Scope& scope) {
    std::unordered_map<std::string_view, Leaf*> by_name;
    for (Leaf* leaf : scope.leaves()) by_name.emplace(scope.name(*leaf), leaf);
    const Leaves found_sources = scope.matching(sources, "tensor", is_tensor);
    if (found_sources.empty()) return;
    for (Leaf* namer : has_one_source ? scope.matching(namers) : found_sources) {
      Leaf* source = has_one_source ? found_sources[0] : namer;
      const std::string name = to.fill(from.capture(scope.name(*namer)).value());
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
