#pragma once

#include <functional>

#include <shardwright/value.h>

#include "shard/binary.h"

namespace shardwright {

// The encoding of state trees. Checkpoints hold it, so it may only gain new tags.

/// Tensors of any kind are written as the number that `number_tensor` gives them. PerRank and
/// Stateful values are a UsageError: the caller replaces them first.
void encode_tree(const Value& root, const std::function<std::size_t(const Value&)>& number_tensor,
                 BinaryWriter& out);

/// Tensor number i becomes `tensors[i]`.
Value decode_tree(BinaryReader& in, std::span<const Value> tensors);

}  // namespace shardwright
