#include "runtime/names/rules/rule.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

void strip_prefix(const std::string& prefix, Scope& scope) {
  bool matched = false;
  for (Leaf* leaf : scope.leaves()) {
    const std::string_view name = scope.name(*leaf);
    if (!is_below(name, prefix)) continue;
    scope.rename(*leaf, relative_name(name, prefix));
    matched = true;
  }
  if (!matched) scope.matched_nothing(prefix + ".*");
}

void add_prefix(const std::string& prefix, Scope& scope) {
  for (Leaf* leaf : scope.leaves()) scope.rename(*leaf, join_name(prefix, scope.name(*leaf)));
  if (scope.leaves().empty()) scope.matched_nothing("*");
}

}  // namespace

// strip_prefix: NAME
RulePtr parse_strip_prefix(const Setting& argument, bool backwards) {
  return rule_from(std::bind_front(backwards ? add_prefix : strip_prefix, argument.name()));
}

// add_prefix: NAME
RulePtr parse_add_prefix(const Setting& argument, bool backwards) {
  return parse_strip_prefix(argument, !backwards);
}

}  // namespace shardwright
