#include "runtime/names/rules/each_tensor.h"

#include <algorithm>

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

Derivation::Make on_one(const std::function<EntryPtr(const EntryPtr&)>& apply) {
  if (!apply) return nullptr;
  return [apply](const Entries& inputs) { return Entries{apply(inputs[0])}; };
}

}  // namespace

void require_shape(const Entry& entry, const Shape& pattern) {
  const auto agrees = [](std::int64_t size, std::int64_t wanted) {
    return wanted == -1 || wanted == size;
  };
  if (!std::ranges::equal(entry.shape, pattern, agrees))
    fail<UsageError>("its shape is {}, not {}", to_string(entry.shape), to_string(pattern));
}

RulePtr on_each_tensor(const Setting& match, std::function<Change(Numbers&)> prepare) {
  return layout_rule_from(
      [patterns = PatternList::required(match), prepare = std::move(prepare)](Scope& scope) {
        const Leaves leaves = scope.matching(patterns, "tensor");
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
