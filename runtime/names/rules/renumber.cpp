#include <algorithm>
#include <charconv>
#include <map>

#include "runtime/names/rules/rule.h"
#include "shard/fail.h"
#include "shard/names.h"

namespace shardwright {

// renumber: {match: PATTERN with {n}, add: N} or {match: ..., map: {OLD: NEW, ...}}
//
// With `to: NAME` it also renames, and so can append one list to another.
RulePtr parse_renumber(const Setting& argument, bool backwards) {
  argument.allow_keys({"match", "add", "map", "to"});
  const bool renames = argument.find("to") != nullptr;
  const Setting& from = argument.at(renames && backwards ? "to" : "match");
  const Setting& to = argument.at(renames && !backwards ? "to" : "match");
  const Pattern pattern(from);
  const auto label = std::ranges::find(pattern.wildcards(), "n");
  if (label == pattern.wildcards().end()) from.expected("a pattern with {n} for the number");
  const std::optional<Expression> offset = Expression::find(argument, "add");
  const Setting* listed = argument.find("map");
  if (offset.has_value() == (listed != nullptr))
    argument.reject("\"renumber\" needs either `add` or `map`");
  std::map<std::int64_t, std::int64_t> map;
  if (listed != nullptr) {
    if (listed->kind != Setting::Kind::mapping)
      listed->expected("new numbers by old, such as {4: 1, 8: 2}");
    for (const Setting& item : listed->children) {
      Setting key = item;
      key.scalar = item.key;
      const int before = key.integer();
      const int after = item.integer();
      if (!map.emplace(backwards ? after : before, backwards ? before : after).second)
        item.reject("two numbers become one, which cannot be undone");
    }
  }
  return rule_from([=, position = label - pattern.wildcards().begin(),
                    result = NameTemplate(to, pattern)](Scope& scope) {
    bool has_matched = false;
    for (Leaf* leaf : scope.leaves()) {
      auto captures = pattern.capture(scope.name(*leaf));
      if (!captures || !is_number((*captures)[position])) continue;
      std::string_view& digits = (*captures)[position];
      int old = 0;
      if (std::from_chars(digits.data(), digits.data() + digits.size(), old).ec != std::errc())
        continue;
      if (!offset && !map.contains(old)) continue;
      const std::int64_t number =
          offset ? old + (backwards ? -1 : 1) * scope.numbers(*offset) : map.at(old);
      if (number < 0 && renames && backwards) continue;  // It was in that list before.
      if (number < 0)
        scope.reject(fmt::format("{} would get the number {}", quote(leaf->name), number));
      const std::string text = std::to_string(number);
      digits = text;
      scope.rename(*leaf, result.fill(*captures));
      has_matched = true;
    }
    if (!has_matched) scope.matched_nothing(pattern.text(), {}, "name with such a number");
  });
}

}  // namespace shardwright
