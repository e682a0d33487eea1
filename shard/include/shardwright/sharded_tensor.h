#pragma once

#include <memory>
#include <vector>

#include <shardwright/sharding.h>
#include <shardwright/tensor.h>

namespace shardwright {

/// One box of a sharded tensor and the memory that holds it on this rank.
struct LocalShard {
  /// Which part of the whole tensor this is.
  Box box;
  /// Its elements, in the box's shape.
  Tensor tensor;
};

/// One rank's part of a tensor that is spread over ranks. Like Tensor it is a handle: copies refer
/// to one tensor, and share the ownership of its memory. Nothing here is collective.
class ShardedTensor {
 public:
  /// Allocates the boxes that `sharding` gives to `rank`, in one buffer, and leaves them
  /// uninitialised. `shape` is that of the whole tensor.
  static ShardedTensor empty(Shape shape, DType dtype, Sharding sharding, int rank,
                             Device device = {});
  /// The same as empty(), filled with zeros.
  static ShardedTensor zeros(Shape shape, DType dtype, Sharding sharding, int rank,
                             Device device = {});
  /// Uses existing tensors: one for each of `sharding.boxes(shape, rank)`, in that order. They
  /// may lie on different devices, and device() is then that of the first.
  static ShardedTensor from_local(Shape shape, DType dtype, Sharding sharding, int rank,
                                  std::vector<Tensor> tensors);

  /// The type of the elements.
  DType dtype() const;
  /// The shape of the whole tensor, over all ranks.
  const Shape& shape() const;
  /// Which rank holds which part.
  const Sharding& sharding() const;
  /// The rank whose part this is.
  int rank() const;
  /// Where the local shards are.
  Device device() const;
  /// This rank's shards, in the order of Sharding::boxes(). There may be none.
  const std::vector<LocalShard>& local_shards() const;
  /// The only local shard. Throws UsageError if this rank holds none or several.
  const Tensor& local() const;
  /// What the tensor is to its module.
  Role role() const;
  /// Changes the role, for all handles.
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
  static ShardedTensor allocate(Tensor (*make_buffer)(Shape, DType, Device), Shape shape,
                                DType dtype, Sharding sharding, int rank, Device device);

  std::shared_ptr<State> state_;
};

}  // namespace shardwright
