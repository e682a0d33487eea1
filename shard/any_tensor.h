#pragma once

#include <string>

#include <shardwright/value.h>

#include "shard/entry.h"

// A Value can hold a Tensor, a ShardedTensor or a StoredTensor. These functions take any of them.
namespace shardwright {

DType dtype_of(const Value& tensor);
/// The global shape.
const Shape& shape_of(const Value& tensor);
Role role_of(const Value& tensor);
/// The host for a StoredTensor, or a value that is no tensor.
Device device_of(const Value& tensor);
/// Calls `visit(box, tensor)` for this rank's memory: a Tensor is one whole shard, and a
/// StoredTensor has none.
template <class Visit>
void for_each_local_shard(const Value& tensor, const Visit& visit) {
  if (const auto* plain = tensor.get_if<Tensor>()) visit(Box::whole(plain->shape()), *plain);
  if (const auto* sharded = tensor.get_if<ShardedTensor>()) {
    for (const LocalShard& shard : sharded->local_shards()) visit(shard.box, shard.tensor);
  }
}
/// A StoredTensor's entry, or a new one over the others' memory.
EntryPtr entry_of(const Value& tensor);
/// A key that is equal for tied tensors: those with the same handle or entry, or with the same
/// elements in memory.
std::string tie_key(const Value& tensor);
/// For messages: "float32 [4, 8]" for a tensor, and the type's name for anything else.
std::string form_of(const Value& value);

}  // namespace shardwright
