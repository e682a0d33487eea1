#include "shard/any_tensor.h"

#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

template <class Visit>
decltype(auto) visit_tensor(const Value& tensor, const Visit& visit) {
  if (const auto* stored = tensor.get_if<StoredTensor>()) return visit(*stored);
  if (const auto* sharded = tensor.get_if<ShardedTensor>()) return visit(*sharded);
  return visit(tensor.as<Tensor>());
}

}  // namespace

DType dtype_of(const Value& tensor) {
  return visit_tensor(tensor, [](const auto& held) { return held.dtype(); });
}

const Shape& shape_of(const Value& tensor) {
  return visit_tensor(tensor, [](const auto& held) -> const Shape& { return held.shape(); });
}

Role role_of(const Value& tensor) {
  if (const auto* stored = tensor.get_if<StoredTensor>()) return stored->entry()->role;
  if (const auto* sharded = tensor.get_if<ShardedTensor>()) return sharded->role();
  return tensor.as<Tensor>().role();
}

Device device_of(const Value& tensor) {
  if (const auto* sharded = tensor.get_if<ShardedTensor>()) return sharded->device();
  return tensor.is<Tensor>() ? tensor.as<Tensor>().device() : Device();
}

EntryPtr entry_of(const Value& tensor) {
  if (const auto* stored = tensor.get_if<StoredTensor>()) return stored->entry();
  if (const auto* sharded = tensor.get_if<ShardedTensor>()) return make_memory_entry(*sharded);
  return make_memory_entry(tensor.as<Tensor>());
}

std::string tie_key(const Value& tensor) {
  BinaryWriter key;
  if (const auto* plain = tensor.get_if<Tensor>(); plain != nullptr && plain->numel() > 0) {
    key.fixed(plain->data());
    key.fixed(plain->dtype());
    key.shape(plain->shape());
    key.shape(plain->strides());
  } else {
    // All copies of a handle share one shape object, so its address identifies the tensor.
    key.fixed(&shape_of(tensor));
  }
  return key.take();
}

std::string form_of(const Value& value) {
  if (!is_tensor(value)) return std::string(value.type_name());
  return fmt::format("{} {}", to_string(dtype_of(value)), to_string(shape_of(value)));
}

}  // namespace shardwright
