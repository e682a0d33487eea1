#include "runtime/policy/rules/each_tensor.h"

namespace shardwright {
namespace {

Derivation::Make on_one(const std::function<EntryPtr(const EntryPtr&)>& apply) {
  if (!apply) return nullptr;
  return [apply](const Entries& inputs) { return Entries{apply(inputs[0])}; };
}

}  // namespace

RulePtr on_each_tensor(const Setting& match, std::function<Change(Numbers&)> prepare) {
  return layout_rule_from(
      [patterns = PatternList::required(match), prepare = std::move(prepare)](Scope& scope) {
        const std::vector<Leaf*> leaves = scope.matching(patterns, "tensor");
        if (leaves.empty()) return;
        const Change change = prepare(scope.numbers);
        for (Leaf* leaf : leaves) {
          scope.derive({{leaf},
                        {std::string(scope.name(*leaf))},
                        on_one(change.apply),
                        on_one(change.apply_to_scales),
                        change.takes_ragged_blocks});
        }
      });
}

}  // namespace shardwright
