#include "formats/native/arrangement.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/hash_index.h"
#include "shard/huge_pages.h"

namespace shardwright::native {
namespace {

constexpr std::size_t kWidestListed = 16;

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
      shards_(shards) {
  HashIndex<std::uint32_t> firsts;
  first_alike_.reserve(tensors_.size());
  for (std::uint32_t i = 0; i < tensors_.size(); ++i) {
    const TensorRow& row = tensors_[i];
    if (numel(row.shape) > 0) filled_tensors_by_sharding_[row.sharding].push_back(i);
    const auto is_alike = [&](std::uint32_t other) {
      return tensors_[other].sharding == row.sharding && tensors_[other].shape == row.shape;
    };
    const std::uint32_t* first = firsts.find_or_add(hash_of(row.shape) + row.sharding, is_alike, i);
    first_alike_.push_back(first != nullptr ? *first : i);
  }
  const auto add_use = [&](int shard, Use use) {
    if (static_cast<std::size_t>(shard) < shards) {
      other_uses_[shard].push_back(use);
    } else {
      stray_shard_ = shard;
    }
  };
  for (std::size_t number = 0; number < shardings_.size(); ++number) {
    const Sharding& sharding = shardings_[number];
    if (sharding.is_regular() && sharding.mesh().ranks().size() > kWidestListed) {
      wide_shardings_.push_back(number);
      const int last = std::ranges::max(sharding.mesh().ranks());
      if (static_cast<std::size_t>(last) >= shards) stray_shard_ = last;
      continue;
    }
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
    return fmt::format("a sharding names shard {}, but there are {}", *stray_shard_, shards_);
  }
  for (std::size_t number = 0; number < shardings_.size(); ++number) {
    for (const std::size_t tensor : filled_tensors_by_sharding_[number]) {
      if (first_alike_[tensor] != tensor) continue;
      const Shape& shape = tensors_[tensor].shape;
      if (const auto fault = find_sharding_fault(shardings_[number], shape)) {
        return fmt::format("tensor {} of shape {}: {}", tensor, to_string(shape), *fault);
      }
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
    if (do_meet(held.box, box)) parts.push_back({held.rank, i, held.box});
  }
  return parts;
}

std::vector<Arrangement::Use> Arrangement::uses_of(std::size_t shard) const {
  const auto listed = other_uses_.find(shard);
  std::vector<Use> uses = listed != other_uses_.end() ? listed->second : std::vector<Use>();
  for (const std::size_t number : wide_shardings_) {
    if (shardings_[number].mesh().coordinate(static_cast<int>(shard))) uses.push_back({number, 0});
  }
  return uses;
}

Box Arrangement::box_of(const Place& place, std::size_t shard) const {
  const TensorRow& row = tensors_[place.tensor];
  const Sharding& sharding = shardings_[row.sharding];
  if (!sharding.is_regular()) return sharding.shards()[place.ordinal].box;
  return std::move(sharding.boxes(row.shape, static_cast<int>(shard))[0]);
}

ShardPlaces Arrangement::places(std::size_t shard) const {
  const std::vector<Use> uses = uses_of(shard);
  ShardPlaces found;
  std::size_t most = 0;
  for (const Use& use : uses) most += filled_tensors_by_sharding_[use.sharding].size();
  reserve_large(found.places, most);
  for (const Use& use : uses) {
    std::unordered_map<std::uint32_t, std::int64_t> counts;
    for (const std::size_t tensor : filled_tensors_by_sharding_[use.sharding]) {
      Place place{static_cast<std::uint32_t>(tensor), static_cast<std::uint32_t>(use.ordinal)};
      const auto [count, is_new] = counts.try_emplace(first_alike_[tensor]);
      if (is_new) count->second = numel(box_of(place, shard).shape);
      place.offset = count->second;  // Until the places are in order, and these can be added up.
      if (count->second > 0) found.places.push_back(place);
    }
  }
  if (uses.size() > 1) {
    std::ranges::sort(found.places, {},
                      [](const Place& place) { return std::pair(place.tensor, place.ordinal); });
  }
  for (Place& place : found.places) {
    const DType dtype = tensors_[place.tensor].dtype;
    std::int64_t& end = found.sizes[dtype];
    place.offset = std::exchange(end, end + place.offset * size_of(dtype));
  }
  return found;
}

std::vector<PlacedBox> Arrangement::contents(std::size_t shard) const {
  std::vector<PlacedBox> placed;
  for (const Place& place : places(shard).places) {
    placed.push_back({place.tensor,
                      {static_cast<int>(shard), place.ordinal, box_of(place, shard)},
                      place.offset});
  }
  return placed;
}

}  // namespace shardwright::native
