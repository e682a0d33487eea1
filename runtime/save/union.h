#pragma once

#include <vector>

#include <shardwright/value.h>

namespace shardwright {

/// The union of the ranks' states, which are trees of TensorNotes by rank. Each of its notes says
/// which one rank stores each element. Throws MismatchError where ranks disagree on a plain value,
/// a dtype or a shape, or leave part of a tensor to nobody.
Value unite_states(const std::vector<Value>& states);

}  // namespace shardwright
