#include "runtime/names/policy/rule.h"

namespace shardwright {

RulePtr parse_drop(const Setting& argument, bool /*backwards*/) {
  return rule_from([patterns = PatternList::required(argument)](Scope& scope) {
    for (Leaf* leaf : scope.matching(patterns)) leaf->dropped = true;
  });
}

}  // namespace shardwright
