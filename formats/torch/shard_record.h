#pragma once

#include "formats/common/pickle/tree_builder.h"
#include "formats/torch/tensor_record.h"

// What one rank's pickle says about a ShardedTensor or a DTensor. Faults are Malformed.
namespace shardwright::torch_save {

/// A box of the whole tensor, and where it starts in one of the rank's local tensors.
struct LocalBox {
  Box box;
  Shape local_offset;
};

struct LocalRecord {
  pickle::Ref tensor;
  /// The shape that it must have.
  Shape shape;
  /// None is empty, and all lie inside the whole.
  std::vector<LocalBox> boxes;
};

struct ShardRecord {
  std::vector<LocalRecord> locals;
  bool is_parameter = false;
  /// The job had at least this many ranks.
  std::int64_t least_ranks = 0;
  /// What the tensor is, if its shards are not boxes of its values.
  std::string unreadable;
};

/// Nothing if `ref`, a tensor of this shape, is of another class. Boxes are charged to `budget`.
std::optional<ShardRecord> parse_shards(const pickle::Graph& graph, pickle::Ref ref,
                                        const Shape& shape, pickle::CopyBudget& budget);

}  // namespace shardwright::torch_save
