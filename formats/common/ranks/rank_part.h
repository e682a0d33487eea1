#pragma once

#include <shardwright/value.h>

#include "shard/entry.h"

namespace shardwright {

/// What one rank's file holds of a tensor. It cannot be read until unite_ranks() has joined it to
/// the other ranks' parts.
class RankPart final : public Entry {
 public:
  /// The chunks are not empty and lie inside the shape. `path` is the file that lists them.
  RankPart(DType dtype, Shape shape, Role role, std::vector<Chunk> chunks, std::string path)
      : Entry(dtype, std::move(shape), role), chunks(std::move(chunks)), path(std::move(path)) {}

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override;
  std::string defect() const override;
  bool is_whole() const;

  const std::vector<Chunk> chunks;
  const std::string path;
  /// The job that saved it had at least this many ranks.
  std::int64_t least_ranks = 0;
  /// Why it cannot be read even together with the others, if so.
  std::string refusal;
};

/// Null if the value is anything else.
const RankPart* as_rank_part(const Value& value);
/// Those of a tree, in its order.
std::vector<const RankPart*> rank_parts(const Value& root);

}  // namespace shardwright
