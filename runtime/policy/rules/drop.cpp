#include "runtime/policy/rule.h"

namespace shardwright {
namespace {

class Drop final : public Rule {
 public:
  explicit Drop(const Setting& argument) : patterns_(argument) {
    if (patterns_.patterns().empty()) argument.expected("at least one pattern");
  }

  void apply(Scope& scope) const override {
    for (Leaf* leaf : scope.matching(patterns_)) leaf->dropped = true;
  }

 private:
  PatternList patterns_;
};

}  // namespace

RulePtr parse_drop(const Setting& argument) { return std::make_shared<Drop>(argument); }

}  // namespace shardwright
