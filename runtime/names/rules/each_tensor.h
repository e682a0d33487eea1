#pragma once

#include "runtime/names/rules/rule.h"
#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright {

/// Throws a UsageError unless the entry has this shape, in which -1 is any size.
void require_shape(const Entry& entry, const Shape& pattern);

/// What a rule does to one tensor: `apply` wraps its entry in views. The other two fields are for
/// block scales, as in Derivation. Without them, the rule refuses a tensor that has such scales.
struct Change {
  std::function<EntryPtr(const EntryPtr&)> apply;
  std::function<EntryPtr(const EntryPtr&)> apply_to_scales;
  bool takes_ragged_blocks = false;
};

/// A layout rule that changes each tensor that `match` finds, under its own name. `prepare` is
/// called only if there is one, so an optional rule needs no numbers that it does not use.
RulePtr on_each_tensor(const Setting& match, std::function<Change(Numbers&)> prepare);

}  // namespace shardwright
