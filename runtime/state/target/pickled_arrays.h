#pragma once

#include <shardwright/value.h>

#include "shard/entry.h"

// torch.save pickles a NumPy array with its elements inline, so a catalog has it as a foreign
// object and not as a tensor. A target may still have a tensor in its place.
namespace shardwright {

/// Whether a value is, or holds, a NumPy array of numbers as pickle writes one.
bool holds_pickled_array(const Value& value);

/// A copy of such an array as a tensor, or null for any other value.
EntryPtr entry_of_pickled_array(const Value& value);

}  // namespace shardwright
