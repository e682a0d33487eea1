#include <shardwright/sharding.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/limits.h"

namespace shardwright {
namespace {

std::vector<int> first_ranks(const Shape& shape) {
  if (numel(shape) > limits::kRanks) {
    fail<UsageError>("a mesh of shape {} has over {} ranks", to_string(shape), limits::kRanks);
  }
  std::vector<int> ranks(numel(shape));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// The distance between neighbours, if the ranks are valid and ascend evenly. Else zero.
int even_step_of(const std::vector<int>& ranks) {
  if (ranks[0] < 0 || (ranks.size() > 1 && ranks[1] <= ranks[0])) return 0;
  const int step = ranks.size() > 1 ? ranks[1] - ranks[0] : 1;
  const auto is_uneven = [&](int rank, int next) { return rank + step != next; };
  return std::ranges::adjacent_find(ranks, is_uneven) == ranks.end() ? step : 0;
}

std::size_t tensor_dim(Shard shard, const Shape& shape) {
  const auto dims = static_cast<int>(shape.size());
  if (shard.dim < -dims || shard.dim >= dims) {
    fail<UsageError>("cannot shard dimension {} of shape {}", shard.dim, to_string(shape));
  }
  return shard.dim < 0 ? shard.dim + dims : shard.dim;
}

std::int64_t chunk_size(std::int64_t size, std::int64_t parts) {
  return size / parts + (size % parts != 0 ? 1 : 0);
}

// Narrows `box` to chunk number `part` of `parts` along `dim`, as `torch.chunk` cuts them.
void take_chunk(Box& box, std::size_t dim, std::int64_t parts, std::int64_t part) {
  const std::int64_t size = box.shape[dim];
  const std::int64_t chunk = chunk_size(size, parts);
  const std::int64_t begin = std::min(size, part * chunk);
  box.offset[dim] += begin;
  box.shape[dim] = std::min(chunk, size - begin);
}

// Descends the mesh from `mesh_dim`, entering only the parts of `held` that `wanted` reaches.
void collect_overlaps(const Sharding& sharding, const Box& wanted, Box& held, std::size_t mesh_dim,
                      std::int64_t position, std::vector<RankBox>& found) {
  const Mesh& mesh = sharding.mesh();
  if (mesh_dim == mesh.shape().size()) {
    found.push_back({mesh.ranks()[position], held});
    return;
  }
  const std::int64_t parts = mesh.shape()[mesh_dim];
  const auto* shard = std::get_if<Shard>(&sharding.placements()[mesh_dim]);
  if (shard == nullptr) {
    for (std::int64_t part = 0; part < parts; ++part) {
      collect_overlaps(sharding, wanted, held, mesh_dim + 1, position * parts + part, found);
    }
    return;
  }
  const std::size_t dim = tensor_dim(*shard, held.shape);
  const std::int64_t chunk = chunk_size(held.shape[dim], parts);
  const std::int64_t begin = wanted.offset[dim] - held.offset[dim];
  const std::int64_t end = std::min(begin + wanted.shape[dim], held.shape[dim]);
  for (std::int64_t part = std::max<std::int64_t>(begin, 0) / chunk; part * chunk < end; ++part) {
    const std::pair outer(held.offset[dim], held.shape[dim]);
    take_chunk(held, dim, parts, part);
    collect_overlaps(sharding, wanted, held, mesh_dim + 1, position * parts + part, found);
    std::tie(held.offset[dim], held.shape[dim]) = outer;
  }
}

}  // namespace

struct Mesh::Grid {
  Shape shape;
  std::vector<int> ranks;
  // Of evenly spaced ranks, which are the usual kind, and need no table of positions. Else zero.
  int step = 0;
  std::unordered_map<int, std::int64_t> positions;

  std::optional<std::int64_t> position_of(int rank) const {
    if (step == 0) {
      const auto found = positions.find(rank);
      return found == positions.end() ? std::nullopt : std::optional(found->second);
    }
    const std::int64_t position = (std::int64_t{rank} - ranks[0]) / step;
    const bool is_member = position >= 0 && position < std::ssize(ranks) && ranks[position] == rank;
    return is_member ? std::optional(position) : std::nullopt;
  }
};

Mesh::Mesh(Shape shape) { *this = Mesh(shape, first_ranks(shape)); }

Mesh::Mesh(Shape shape, std::vector<int> ranks) {
  if (ranks.empty() || numel(shape) != std::ssize(ranks)) {
    fail<UsageError>("a mesh of shape {} cannot hold {} ranks", to_string(shape), ranks.size());
  }
  if (shape.size() > limits::kDimensions ||
      *std::max_element(ranks.begin(), ranks.end()) >= limits::kRanks) {
    fail<UsageError>("a mesh has at most {} dimensions, and ranks below {}", limits::kDimensions,
                     limits::kRanks);
  }
  const int step = even_step_of(ranks);
  Grid grid{std::move(shape), std::move(ranks), step, {}};
  for (std::size_t i = 0; step == 0 && i < grid.ranks.size(); ++i) {
    const int rank = grid.ranks[i];
    if (rank < 0 || !grid.positions.emplace(rank, i).second) {
      fail<UsageError>("rank {} is negative or stands twice in a mesh", rank);
    }
  }
  grid_ = std::make_shared<const Grid>(std::move(grid));
}

const Shape& Mesh::shape() const { return grid_->shape; }
const std::vector<int>& Mesh::ranks() const { return grid_->ranks; }

std::optional<Shape> Mesh::coordinate(int rank) const {
  const std::optional<std::int64_t> found = grid_->position_of(rank);
  if (!found) return std::nullopt;
  Shape coordinate(shape().size());
  std::int64_t position = *found;
  for (std::size_t d = coordinate.size(); d-- > 0; position /= shape()[d]) {
    coordinate[d] = position % shape()[d];
  }
  return coordinate;
}

bool operator==(const Mesh& a, const Mesh& b) {
  return a.grid_ == b.grid_ || (a.shape() == b.shape() && a.ranks() == b.ranks());
}

struct Sharding::Description {
  std::optional<Mesh> mesh;
  std::vector<Placement> placements;
  std::vector<RankBox> shards;
  friend bool operator==(const Description&, const Description&) = default;
};

Sharding::Sharding(Mesh mesh, std::vector<Placement> placements) {
  if (placements.size() != mesh.shape().size()) {
    fail<UsageError>("a mesh of shape {} needs {} placements, not {}", to_string(mesh.shape()),
                     mesh.shape().size(), placements.size());
  }
  description_ =
      std::make_shared<const Description>(Description{std::move(mesh), std::move(placements), {}});
}

Sharding::Sharding(std::vector<RankBox> shards)
    : description_(std::make_shared<const Description>(Description{{}, {}, std::move(shards)})) {}

bool Sharding::is_regular() const { return description_->mesh.has_value(); }
const std::vector<Placement>& Sharding::placements() const { return description_->placements; }

const Mesh& Sharding::mesh() const {
  if (!is_regular()) fail<UsageError>("an explicit list of shards has no mesh");
  return *description_->mesh;
}

const std::vector<RankBox>& Sharding::shards() const {
  if (is_regular()) fail<UsageError>("a regular sharding has no list of shards");
  return description_->shards;
}

std::vector<Box> Sharding::boxes(const Shape& shape, int rank) const {
  std::vector<Box> held;
  if (!is_regular()) {
    for (const RankBox& shard : shards()) {
      if (shard.rank != rank) continue;
      if (!fits(shard.box, shape)) {
        fail<UsageError>("shard {} of rank {} lies outside the shape {}", to_string(shard.box),
                         rank, to_string(shape));
      }
      held.push_back(shard.box);
    }
  } else if (const auto coordinate = mesh().coordinate(rank)) {
    Box& box = held.emplace_back(Box::whole(shape));
    for (std::size_t d = 0; d < placements().size(); ++d) {
      if (const auto* shard = std::get_if<Shard>(&placements()[d])) {
        take_chunk(box, tensor_dim(*shard, shape), mesh().shape()[d], (*coordinate)[d]);
      }
    }
  }
  return held;
}

std::vector<RankBox> Sharding::overlapping(const Shape& shape, const Box& box) const {
  std::vector<RankBox> found;
  if (!is_regular()) {
    std::copy_if(shards().begin(), shards().end(), std::back_inserter(found),
                 [&](const RankBox& shard) { return do_meet(shard.box, box); });
  } else if (Box whole = Box::whole(shape); do_meet(whole, box)) {
    collect_overlaps(*this, box, whole, 0, 0, found);
  }
  return found;
}

bool operator==(const Sharding& a, const Sharding& b) {
  return a.description_ == b.description_ || *a.description_ == *b.description_;
}

}  // namespace shardwright
