#pragma once

#include <functional>

#include <shardwright/value.h>

#include "shard/binary.h"
#include "shard/byte_chain.h"

// The binary encoding of state trees. Checkpoints hold it, so it may only gain new tags.
namespace shardwright {

/// The first byte of each value.
enum class TreeTag : std::uint8_t {
  none = 0,
  false_value = 1,
  true_value = 2,
  integer = 3,
  big_integer = 4,
  real = 5,
  text = 6,
  bytes = 7,
  list = 8,
  tuple = 9,
  dict = 10,
  object = 11,
  tensor = 12,
};

/// Tensors of any kind are written as the number that `number_tensor` gives them. PerRank and
/// Stateful values are a UsageError: the caller replaces them first.
void encode_tree(const Value& root, const std::function<std::size_t(const Value&)>& number_tensor,
                 BinaryWriter& out);

/// The same bytes, which share the tree's packed values rather than copy them.
ByteChain encode_tree(const Value& root,
                      const std::function<std::size_t(const Value&)>& number_tensor);

/// The reverse of encode_tree(). Tensor number i becomes `tensors[i]`.
Value decode_tree(BinaryReader& in, std::span<const Value> tensors);

}  // namespace shardwright
