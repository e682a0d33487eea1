#include "runtime/state/target/allocator.h"

#include "shard/any_tensor.h"

namespace shardwright {

Allocator& Allocator::standard() {
  static Allocator allocator;
  return allocator;
}

Value Allocator::allocate(const Shape& shape, DType dtype, const Value* like) {
  if (const auto* sharded = like != nullptr ? like->get_if<ShardedTensor>() : nullptr)
    return ShardedTensor::empty(shape, dtype, sharded->sharding(), sharded->rank(),
                                sharded->device());
  return Tensor::empty(shape, dtype, like != nullptr ? device_of(*like) : Device());
}

void Allocator::install(const Value& target, const Value& resized) {
  if (const auto* plain = resized.get_if<Tensor>()) return target.as<Tensor>().set_data(*plain);
  target.as<ShardedTensor>().set_data(resized.as<ShardedTensor>());
}

}  // namespace shardwright
