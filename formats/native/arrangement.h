#pragma once

#include <optional>
#include <string>
#include <vector>

#include <shardwright/sharding.h>
#include <shardwright/tensor.h>

namespace shardwright::native {

struct TensorRow {
  DType dtype = DType::uint8;
  Shape shape;
  Role role = Role::plain;
  std::size_t sharding = 0;
};

/// A non-empty box of a tensor in a shard.
struct ShardBox {
  int shard = 0;
  std::size_t ordinal = 0;  ///< Orders and tells apart the boxes of one tensor in one shard.
  Box box;
};

struct PlacedBox {
  std::size_t tensor = 0;
  ShardBox part;
  std::int64_t offset = 0;  ///< In bytes, inside the shard's dataset of the tensor's dtype.
};

/// Works out where every box lies from the shapes and shardings alone. Writer and reader share it,
/// which is why no offsets are stored. The cost of a question follows the size of its answer.
class Arrangement {
 public:
  /// Every row names one of `shardings`.
  Arrangement(std::vector<TensorRow> tensors, std::vector<Sharding> shardings, std::size_t shards);

  /// Why the shardings do not put each element into exactly one shard. Ask before the rest.
  std::optional<std::string> find_fault() const;

  const std::vector<TensorRow>& tensors() const { return tensors_; }
  const std::vector<Sharding>& shardings() const { return shardings_; }
  /// The parts of a tensor that share an element with `box`.
  std::vector<ShardBox> overlapping(std::size_t tensor, const Box& box) const;
  /// All that a shard holds, ordered by tensor and ordinal.
  std::vector<PlacedBox> contents(std::size_t shard) const;

 private:
  struct Use {
    std::size_t sharding;
    std::size_t ordinal;  // The position in an explicit list.
  };

  std::vector<TensorRow> tensors_;
  std::vector<Sharding> shardings_;
  std::vector<std::vector<std::size_t>> filled_tensors_by_sharding_;
  std::vector<std::vector<Use>> uses_by_shard_;
  std::optional<int> stray_shard_;
};

}  // namespace shardwright::native
