#include "runtime/names/rules/rule.h"

namespace shardwright {

// drop: PATTERNS
RulePtr parse_drop(const Setting& argument, bool /*backwards*/) {
  return rule_from([patterns = PatternList::required(argument)](Scope& scope) {
    for (Leaf* leaf : scope.matching(patterns)) leaf->dropped = true;
  });
}

}  // namespace shardwright
