#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include <shardwright/box.h>

namespace shardwright {

/// Ranks arranged in an N-dimensional grid. Immutable and cheap to copy.
class Mesh {
 public:
  /// Ranks 0, 1, ... in row-major order.
  explicit Mesh(Shape shape);
  /// The given distinct ranks in row-major order.
  Mesh(Shape shape, std::vector<int> ranks);
  /// Ranks 0 to `size` - 1 in one dimension.
  static Mesh line(int size) { return Mesh(Shape{size}); }

  const Shape& shape() const;
  const std::vector<int>& ranks() const;
  /// Where `rank` stands in the grid, or nothing if it is not a member.
  std::optional<Shape> coordinate(int rank) const;

  friend bool operator==(const Mesh& a, const Mesh& b);

 private:
  struct Grid;
  std::shared_ptr<const Grid> grid_;
};

/// Cuts tensor dimension `dim` along one mesh dimension as `torch.chunk` does: parts of
/// ceil(n / k), so the last ones may be short or empty. A negative `dim` counts from the end.
struct Shard {
  int dim = 0;
  friend bool operator==(const Shard&, const Shard&) = default;
};

/// Repeats the data along one mesh dimension.
struct Replicate {
  friend bool operator==(const Replicate&, const Replicate&) = default;
};

using Placement = std::variant<Replicate, Shard>;

/// One box of a tensor and a rank that holds it.
struct RankBox {
  int rank = 0;
  Box box;
  friend bool operator==(const RankBox&, const RankBox&) = default;
};

/// Which rank holds which part of a tensor. Immutable and cheap to copy.
class Sharding {
 public:
  /// A regular sharding: one placement for each mesh dimension, applied left to right.
  Sharding(Mesh mesh, std::vector<Placement> placements);
  /// An explicit list. A rank may hold any number of boxes, and equal boxes are replicas. To load
  /// or save, a rank need only list its own.
  explicit Sharding(std::vector<RankBox> shards);

  bool is_regular() const;
  /// Of a regular sharding only.
  const Mesh& mesh() const;
  const std::vector<Placement>& placements() const;
  /// Of an explicit sharding only.
  const std::vector<RankBox>& shards() const;

  /// The boxes of a tensor of this shape that `rank` holds, empty ones included.
  std::vector<Box> boxes(const Shape& shape, int rank) const;
  /// The shards, whole, that share an element with `box`, replicas included. For a regular
  /// sharding the cost follows the result, not the size of the mesh.
  std::vector<RankBox> overlapping(const Shape& shape, const Box& box) const;

  friend bool operator==(const Sharding& a, const Sharding& b);

 private:
  struct Description;
  std::shared_ptr<const Description> description_;
};

}  // namespace shardwright
