#include "runtime/match/components.h"
#include "runtime/policy/rule.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

class StripPrefix final : public Rule {
 public:
  explicit StripPrefix(std::string prefix) : prefix_(std::move(prefix)) {}

  void apply(Scope& scope) const override {
    bool matched = false;
    for (Leaf* leaf : scope.leaves()) {
      const std::string_view name = scope.name(*leaf);
      if (!is_below(name, prefix_)) continue;
      scope.rename(*leaf, relative_name(name, prefix_));
      matched = true;
    }
    if (!matched) scope.matched_nothing(prefix_ + ".*");
  }

 private:
  std::string prefix_;
};

class AddPrefix final : public Rule {
 public:
  explicit AddPrefix(std::string prefix) : prefix_(std::move(prefix)) {}

  void apply(Scope& scope) const override {
    for (Leaf* leaf : scope.leaves()) scope.rename(*leaf, join_name(prefix_, scope.name(*leaf)));
    if (scope.leaves().empty()) scope.matched_nothing("*");
  }

 private:
  std::string prefix_;
};

}  // namespace

RulePtr parse_strip_prefix(const Setting& argument) {
  return std::make_shared<StripPrefix>(argument.name());
}

RulePtr parse_add_prefix(const Setting& argument) {
  return std::make_shared<AddPrefix>(argument.name());
}

}  // namespace shardwright
