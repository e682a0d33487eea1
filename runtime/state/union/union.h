#pragma once

#include <vector>

#include <shardwright/value.h>

namespace shardwright {

/// The union of the ranks' states, which are trees of TensorNotes by rank. Each of its notes says
/// which one rank stores each element. Throws MismatchError where ranks disagree on a plain value,
/// a dtype or a shape, or leave part of a tensor to nobody.
///
/// If they `are_alike`, every rank holds what rank 0 does outside its PerRank values, and the other
/// ranks' trees have only those.
Value unite_states(const std::vector<Value>& states, bool are_alike = false);

}  // namespace shardwright
