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

  /// How many ranks lie along each dimension of the grid.
  const Shape& shape() const;
  /// The members, in row-major order.
  const std::vector<int>& ranks() const;
  /// Where `rank` stands in the grid, or nothing if it is not a member.
  std::optional<Shape> coordinate(int rank) const;

  /// Whether both have the same ranks in the same places.
  friend bool operator==(const Mesh& a, const Mesh& b);

 private:
  struct Grid;
  std::shared_ptr<const Grid> grid_;
};

/// Cuts tensor dimension `dim` along one mesh dimension as `torch.chunk` does: parts of
/// ceil(n / k), so the last ones may be short or empty. A negative `dim` counts from the end.
struct Shard {
  /// The dimension of the tensor to cut.
  int dim = 0;
  friend bool operator==(const Shard&, const Shard&) = default;
};

/// Repeats the data along one mesh dimension.
struct Replicate {
  friend bool operator==(const Replicate&, const Replicate&) = default;
};

/// What one dimension of a mesh does with a tensor.
using Placement = std::variant<Replicate, Shard>;

/// One box of a tensor and a rank that holds it.
struct RankBox {
  /// The rank that holds the box.
  int rank = 0;
  /// The part of the tensor that it holds.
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

  /// Whether this is a mesh with placements, and not an explicit list.
  bool is_regular() const;
  /// The mesh of a regular sharding. Throws UsageError for an explicit one.
  const Mesh& mesh() const;
  /// The placements of a regular sharding. An explicit one has none.
  const std::vector<Placement>& placements() const;
  /// The list of an explicit sharding. Throws UsageError for a regular one.
  const std::vector<RankBox>& shards() const;

  /// The boxes of a tensor of this shape that `rank` holds, empty ones included.
  std::vector<Box> boxes(const Shape& shape, int rank) const;
  /// The shards, whole, that share an element with `box`, replicas included. For a regular
  /// sharding the cost follows the result, not the size of the mesh.
  std::vector<RankBox> overlapping(const Shape& shape, const Box& box) const;

  /// Whether both are described alike. A regular sharding never equals an explicit one.
  friend bool operator==(const Sharding& a, const Sharding& b);

 private:
  struct Description;
  std::shared_ptr<const Description> description_;
};

}  // namespace shardwright
