#pragma once

#include <memory>
#include <vector>

#include <shardwright/sharding.h>
#include <shardwright/tensor.h>

namespace shardwright {

/// One box of a sharded tensor and the memory that holds it on this rank.
struct LocalShard {
  Box box;
  Tensor tensor;
};

/// One rank's part of a tensor that is spread over ranks. A handle, like Tensor. Nothing here is
/// collective.
class ShardedTensor {
 public:
  /// Allocates the boxes that `sharding` gives to `rank`, in one buffer.
  static ShardedTensor empty(Shape shape, DType dtype, Sharding sharding, int rank,
                             Device device = {});
  static ShardedTensor zeros(Shape shape, DType dtype, Sharding sharding, int rank,
                             Device device = {});
  /// Uses existing tensors: one for each of `sharding.boxes(shape, rank)`, in that order, all on
  /// one device.
  static ShardedTensor from_local(Shape shape, DType dtype, Sharding sharding, int rank,
                                  std::vector<Tensor> tensors);

  DType dtype() const;
  /// The global shape.
  const Shape& shape() const;
  const Sharding& sharding() const;
  int rank() const;
  Device device() const;
  const std::vector<LocalShard>& local_shards() const;
  /// The only local shard. Throws UsageError if this rank holds none or several.
  const Tensor& local() const;
  Role role() const;
  void set_role(Role role) const;

  /// A copy of this rank's part in new memory.
  ShardedTensor clone() const;
  /// Makes this tensor, through all its handles, take the shape, sharding and memory of `other`.
  void set_data(const ShardedTensor& other) const;
  /// Whether both are handles of one tensor.
  bool is_same(const ShardedTensor& other) const { return state_ == other.state_; }

 private:
  struct State;
  explicit ShardedTensor(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

}  // namespace shardwright
