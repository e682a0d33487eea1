#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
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

/// Where a shard has a box of a tensor.
struct Place {
  std::uint32_t tensor = 0;
  std::uint32_t ordinal = 0;
  std::int64_t offset = 0;  ///< In bytes, inside the shard's dataset of the tensor's dtype.
};

struct ShardPlaces {
  /// Ordered by tensor and ordinal.
  std::vector<Place> places;
  /// The bytes of each dataset.
  std::map<DType, std::int64_t> sizes;
};

struct PlacedBox {
  std::size_t tensor = 0;
  ShardBox part;
  std::int64_t offset = 0;  ///< As in Place.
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
  /// Where a shard has all that it holds.
  ShardPlaces places(std::size_t shard) const;
  /// The same, with the boxes.
  std::vector<PlacedBox> contents(std::size_t shard) const;

 private:
  struct Use {
    std::size_t sharding;
    std::size_t ordinal;  // The position in an explicit list.
  };

  std::vector<Use> uses_of(std::size_t shard) const;
  Box box_of(const Place& place, std::size_t shard) const;

  std::vector<TensorRow> tensors_;
  // For each tensor, the first that has its shape and sharding, and so its boxes.
  std::vector<std::uint32_t> first_alike_;
  std::vector<Sharding> shardings_;
  std::vector<std::vector<std::size_t>> filled_tensors_by_sharding_;
  std::size_t shards_;
  // Nothing is kept for each shard of a wide mesh, so memory does not grow with the ranks.
  std::vector<std::size_t> wide_shardings_;
  std::unordered_map<std::size_t, std::vector<Use>> other_uses_;
  std::optional<int> stray_shard_;
};

}  // namespace shardwright::native
