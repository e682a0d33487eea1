#include "shard/sharding_table.h"

#include <shardwright/error.h>

#include "shard/limits.h"

namespace shardwright {
namespace {

enum Kind : std::uint8_t { kExplicit = 0, kRegular = 1 };
enum PlacementKind : std::uint8_t { kReplicate = 0, kShard = 1 };

// Runs of evenly spaced ranks, so that the usual meshes take a few bytes at any size.
void encode_ranks(const std::vector<int>& ranks, BinaryWriter& out) {
  for (std::size_t first = 0, end = 0; first < ranks.size(); first = end) {
    const int step = first + 1 < ranks.size() ? ranks[first + 1] - ranks[first] : 0;
    for (end = first + 1; end < ranks.size() && ranks[end] - ranks[end - 1] == step;) ++end;
    out.number(end - first);
    out.number(ranks[first]);
    out.integer(step);
  }
}

std::vector<int> decode_ranks(BinaryReader& in, std::size_t count) {
  std::vector<int> ranks;
  while (ranks.size() < count) {
    const std::size_t length = in.index(count - ranks.size() + 1);
    auto rank = static_cast<std::int64_t>(in.index(limits::kRanks));
    const std::int64_t step = in.integer();
    if (step < -limits::kRanks || step > limits::kRanks) in.corrupt("a rank is out of range");
    for (std::size_t i = 0; i < length; ++i, rank += step) {
      if (rank < 0 || rank >= limits::kRanks) in.corrupt("a rank is out of range");
      ranks.push_back(static_cast<int>(rank));
    }
  }
  return ranks;
}

std::string encode_sharding(const Sharding& sharding) {
  BinaryWriter out;
  if (!sharding.is_regular()) {
    out.number(kExplicit);
    out.number(sharding.shards().size());
    for (const RankBox& shard : sharding.shards()) {
      out.number(shard.rank);
      out.shape(shard.box.offset);
      out.shape(shard.box.shape);
    }
    return out.take();
  }
  out.number(kRegular);
  out.shape(sharding.mesh().shape());
  encode_ranks(sharding.mesh().ranks(), out);
  for (const Placement& placement : sharding.placements()) {
    const auto* shard = std::get_if<Shard>(&placement);
    out.number(shard != nullptr ? kShard : kReplicate);
    if (shard != nullptr) out.integer(shard->dim);
  }
  return out.take();
}

Sharding decode_explicit(BinaryReader& in) {
  std::vector<RankBox> shards;
  for (std::size_t left = in.count(); left > 0; --left) {
    shards.push_back({static_cast<int>(in.index(limits::kRanks)), {in.shape(), in.shape()}});
  }
  return Sharding(std::move(shards));
}

Sharding decode_regular(BinaryReader& in, std::int64_t& ranks_left) {
  const Shape shape = in.shape();
  if (numel(shape) > std::min(ranks_left, limits::kRanks)) in.corrupt("the meshes are too large");
  ranks_left -= numel(shape);
  const Mesh mesh(shape, decode_ranks(in, numel(shape)));
  std::vector<Placement> placements(shape.size());
  for (Placement& placement : placements) {
    if (in.index(kShard + 1) == kReplicate) continue;
    const std::int64_t dim = in.integer();
    constexpr auto kMost = static_cast<std::int64_t>(limits::kDimensions);
    if (dim < -kMost || dim >= kMost) in.corrupt("a sharded dimension is out of range");
    placement = Shard{static_cast<int>(dim)};
  }
  return {mesh, std::move(placements)};
}

}  // namespace

std::size_t ShardingTable::add(const Sharding& sharding) {
  const auto [found, added] = numbers_.emplace(encode_sharding(sharding), encoded_.size());
  if (added) encoded_.push_back(found->first);
  return found->second;
}

void ShardingTable::encode(BinaryWriter& out) const {
  out.number(encoded_.size());
  for (const std::string& sharding : encoded_) {
    for (const char byte : sharding) out.fixed(byte);
  }
}

std::vector<Sharding> ShardingTable::decode(BinaryReader& in) {
  std::vector<Sharding> shardings;
  std::int64_t ranks_left = 2 * limits::kRanks;  // A few bytes can claim a huge mesh.
  try {
    for (std::size_t left = in.count(); left > 0; --left) {
      const bool regular = in.index(kRegular + 1) == kRegular;
      shardings.push_back(regular ? decode_regular(in, ranks_left) : decode_explicit(in));
    }
  } catch (const UsageError& error) {
    in.corrupt(error.what());
  }
  return shardings;
}

}  // namespace shardwright
