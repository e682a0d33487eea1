#include "runtime/names/rules/rule.h"

namespace shardwright {

// The row for the rule `name`. It also declares the function that parses the rule, `parse_name`,
// so that no header has to list the rules.
#define SHARDWRIGHT_RULE(name, ...) \
  RuleKind {                        \
    std::string_view(#name),        \
        [] {                        \
          ParseRule parse_##name;   \
          return &parse_##name;     \
        }(),                        \
        __VA_ARGS__                 \
  }

const std::vector<RuleKind>& rule_table() {
  // Error messages list the rules in this order.
  static const std::vector<RuleKind> table{
      SHARDWRIGHT_RULE(unwrap, Inverse::none),
      SHARDWRIGHT_RULE(strip_prefix, Inverse::by_parser),
      SHARDWRIGHT_RULE(add_prefix, Inverse::by_parser),
      SHARDWRIGHT_RULE(rename, Inverse::by_parser),
      SHARDWRIGHT_RULE(renumber, Inverse::by_parser),
      SHARDWRIGHT_RULE(drop, Inverse::none, Effect::preserves),
      SHARDWRIGHT_RULE(cast, Inverse::none),
      SHARDWRIGHT_RULE(dequantize, Inverse::none, Effect::preserves),
      SHARDWRIGHT_RULE(tie, Inverse::by_parser),
      SHARDWRIGHT_RULE(expect, Inverse::by_parser, Effect::preserves),
      SHARDWRIGHT_RULE(transpose, Inverse::by_parser),
      SHARDWRIGHT_RULE(permute, Inverse::by_parser),
      SHARDWRIGHT_RULE(reshape, Inverse::by_parser),
      SHARDWRIGHT_RULE(rotary, Inverse::by_parser),
      SHARDWRIGHT_RULE(slice, Inverse::none),
      SHARDWRIGHT_RULE(pad, Inverse::by_parser),
      SHARDWRIGHT_RULE(trim, Inverse::by_parser),
      SHARDWRIGHT_RULE(concat, Inverse::by_parser),
      SHARDWRIGHT_RULE(split, Inverse::by_parser),
      SHARDWRIGHT_RULE(stack, Inverse::by_parser),
      SHARDWRIGHT_RULE(unstack, Inverse::by_parser),
      SHARDWRIGHT_RULE(join, Inverse::by_parser),
  };
  return table;
}

}  // namespace shardwright
