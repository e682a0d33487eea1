#include <shardwright/sharded_tensor.h>

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {

struct ShardedTensor::State {
  DType dtype;
  Shape shape;
  Sharding sharding;
  int rank;
  std::vector<LocalShard> shards;
  Device device;
  Role role = Role::plain;
};

ShardedTensor::ShardedTensor(std::shared_ptr<State> state) : state_(std::move(state)) {}

// The local shards lie back to back in one buffer, which `make_buffer` allocates.
ShardedTensor ShardedTensor::allocate(Tensor (*make_buffer)(Shape, DType, Device), Shape shape,
                                      DType dtype, Sharding sharding, int rank, Device device) {
  const std::vector<Box> boxes = sharding.boxes(shape, rank);
  std::int64_t total = 0;
  for (const Box& box : boxes) total += numel(box.shape);
  const auto buffer = std::make_shared<Tensor>(make_buffer({total}, dtype, device));
  std::vector<Tensor> tensors;
  std::byte* next = buffer->data();
  for (const Box& box : boxes) {
    tensors.push_back(Tensor::from_blob(next, box.shape, dtype, {}, buffer, device));
    next += tensors.back().nbytes();
  }
  ShardedTensor made =
      from_local(std::move(shape), dtype, std::move(sharding), rank, std::move(tensors));
  made.state_->device = device;  // A rank with no shards has no tensor to tell it.
  return made;
}

ShardedTensor ShardedTensor::empty(Shape shape, DType dtype, Sharding sharding, int rank,
                                   Device device) {
  return allocate(Tensor::empty, std::move(shape), dtype, std::move(sharding), rank, device);
}

ShardedTensor ShardedTensor::zeros(Shape shape, DType dtype, Sharding sharding, int rank,
                                   Device device) {
  return allocate(Tensor::zeros, std::move(shape), dtype, std::move(sharding), rank, device);
}

ShardedTensor ShardedTensor::from_local(Shape shape, DType dtype, Sharding sharding, int rank,
                                        std::vector<Tensor> tensors) {
  valid_nbytes(shape, dtype);
  std::vector<Box> boxes = sharding.boxes(shape, rank);
  if (boxes.size() != tensors.size()) {
    fail<UsageError>("rank {} holds {} shards, but {} tensors were given", rank, boxes.size(),
                     tensors.size());
  }
  const Device device = tensors.empty() ? Device() : tensors[0].device();
  std::vector<LocalShard> shards;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (tensors[i].shape() != boxes[i].shape || tensors[i].dtype() != dtype) {
      fail<UsageError>("shard {} on rank {} must be {} {}, not {} {}", to_string(boxes[i]), rank,
                       to_string(dtype), to_string(boxes[i].shape), to_string(tensors[i].dtype()),
                       to_string(tensors[i].shape()));
    }
    shards.push_back({std::move(boxes[i]), std::move(tensors[i])});
  }
  return ShardedTensor(std::make_shared<State>(
      State{dtype, std::move(shape), std::move(sharding), rank, std::move(shards), device}));
}

DType ShardedTensor::dtype() const { return state_->dtype; }
const Shape& ShardedTensor::shape() const { return state_->shape; }
const Sharding& ShardedTensor::sharding() const { return state_->sharding; }
Device ShardedTensor::device() const { return state_->device; }
int ShardedTensor::rank() const { return state_->rank; }
const std::vector<LocalShard>& ShardedTensor::local_shards() const { return state_->shards; }
Role ShardedTensor::role() const { return state_->role; }
void ShardedTensor::set_role(Role role) const { state_->role = role; }

const Tensor& ShardedTensor::local() const {
  if (local_shards().size() != 1) {
    fail<UsageError>("rank {} holds {} shards, not one; use local_shards()", rank(),
                     local_shards().size());
  }
  return local_shards().front().tensor;
}

ShardedTensor ShardedTensor::clone() const {
  auto copy = std::make_shared<State>(*state_);
  for (LocalShard& shard : copy->shards) shard.tensor = shard.tensor.clone();
  return ShardedTensor(std::move(copy));
}

void ShardedTensor::set_data(const ShardedTensor& other) const {
  const Role kept = role();
  *state_ = *other.state_;
  set_role(kept);
}

}  // namespace shardwright
