#pragma once

#include "runtime/names/policy/rule.h"
#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright {

/// Throws a UsageError unless the entry has this shape, in which -1 is any size.
void require_shape(const Entry& entry, const Shape& pattern);

/// What a rule does to one tensor. The fields are as in Derivation.
struct Change {
  std::function<EntryPtr(const EntryPtr&)> apply;
  std::function<EntryPtr(const EntryPtr&)> apply_to_scales;
  bool takes_ragged_blocks = false;
};

/// A layout rule that changes each tensor that `match` finds, under its own name. `prepare` is
/// called only if there is one, so an optional rule needs no numbers that it does not use.
RulePtr on_each_tensor(const Setting& match, std::function<Change(Numbers&)> prepare);

}  // namespace shardwright
