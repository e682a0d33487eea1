#include "formats/native/arrangement.h"

#include <algorithm>
#include <map>

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright::native {
namespace {

std::optional<std::string> find_sharding_fault(const Sharding& sharding, const Shape& shape) {
  if (!sharding.is_regular()) {
    std::vector<Box> boxes;
    for (const RankBox& shard : sharding.shards()) boxes.push_back(shard.box);
    return find_coverage_fault(shape, boxes);
  }
  const auto dims = static_cast<int>(shape.size());
  for (std::size_t d = 0; d < sharding.placements().size(); ++d) {
    const auto* shard = std::get_if<Shard>(&sharding.placements()[d]);
    if (shard == nullptr && sharding.mesh().shape()[d] > 1) return "its elements are replicated";
    if (shard != nullptr && (shard->dim < -dims || shard->dim >= dims)) {
      return fmt::format("it has no dimension {} to shard", shard->dim);
    }
  }
  return std::nullopt;
}

}  // namespace

Arrangement::Arrangement(std::vector<TensorRow> tensors, std::vector<Sharding> shardings,
                         std::size_t shards)
    : tensors_(std::move(tensors)),
      shardings_(std::move(shardings)),
      filled_tensors_by_sharding_(shardings_.size()),
      uses_by_shard_(shards) {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (numel(tensors_[i].shape) > 0)
      filled_tensors_by_sharding_[tensors_[i].sharding].push_back(i);
  }
  const auto add_use = [&](int shard, Use use) {
    if (static_cast<std::size_t>(shard) < shards) {
      uses_by_shard_[shard].push_back(use);
    } else {
      stray_shard_ = shard;
    }
  };
  for (std::size_t number = 0; number < shardings_.size(); ++number) {
    const Sharding& sharding = shardings_[number];
    if (sharding.is_regular()) {
      for (const int shard : sharding.mesh().ranks()) add_use(shard, {number, 0});
      continue;
    }
    for (std::size_t i = 0; i < sharding.shards().size(); ++i) {
      if (!sharding.shards()[i].box.empty()) add_use(sharding.shards()[i].rank, {number, i});
    }
  }
}

std::optional<std::string> Arrangement::find_fault() const {
  if (stray_shard_) {
    return fmt::format("a sharding names shard {}, but there are {}", *stray_shard_,
                       uses_by_shard_.size());
  }
  for (std::size_t number = 0; number < shardings_.size(); ++number) {
    // An explicit list fits one shape only, so it is swept once, however many tensors share it.
    const Shape* checked = nullptr;
    for (const std::size_t tensor : filled_tensors_by_sharding_[number]) {
      const Shape& shape = tensors_[tensor].shape;
      if (checked != nullptr && *checked == shape) continue;
      if (const auto fault = find_sharding_fault(shardings_[number], shape)) {
        return fmt::format("tensor {} of shape {}: {}", tensor, to_string(shape), *fault);
      }
      checked = &shape;
    }
  }
  return std::nullopt;
}

std::vector<ShardBox> Arrangement::overlapping(std::size_t tensor, const Box& box) const {
  std::vector<ShardBox> parts;
  if (box.empty()) return parts;
  const TensorRow& row = tensors_[tensor];
  const Sharding& sharding = shardings_[row.sharding];
  if (sharding.is_regular()) {
    for (RankBox& held : sharding.overlapping(row.shape, box)) {
      parts.push_back({held.rank, 0, std::move(held.box)});
    }
    return parts;
  }
  for (std::size_t i = 0; i < sharding.shards().size(); ++i) {
    const RankBox& held = sharding.shards()[i];
    if (!held.box.empty() && intersect(held.box, box)) parts.push_back({held.rank, i, held.box});
  }
  return parts;
}

std::vector<PlacedBox> Arrangement::contents(std::size_t shard) const {
  const auto rank = static_cast<int>(shard);
  std::vector<PlacedBox> placed;
  for (const Use& use : uses_by_shard_[shard]) {
    const Sharding& sharding = shardings_[use.sharding];
    for (const std::size_t tensor : filled_tensors_by_sharding_[use.sharding]) {
      Box box = sharding.is_regular() ? std::move(sharding.boxes(tensors_[tensor].shape, rank)[0])
                                      : Box(sharding.shards()[use.ordinal].box);
      if (!box.empty()) placed.push_back({tensor, {rank, use.ordinal, std::move(box)}});
    }
  }
  std::sort(placed.begin(), placed.end(), [](const PlacedBox& a, const PlacedBox& b) {
    return std::tie(a.tensor, a.part.ordinal) < std::tie(b.tensor, b.part.ordinal);
  });
  std::map<DType, std::int64_t> ends;
  for (PlacedBox& item : placed) {
    const DType dtype = tensors_[item.tensor].dtype;
    item.offset = ends[dtype];
    ends[dtype] += numel(item.part.box.shape) * size_of(dtype);
  }
  return placed;
}

}  // namespace shardwright::native
