#pragma once

#include <span>

#include "shard/catalog.h"

namespace shardwright {

/// What each rank's file holds under one name, where the files do not say how it was split. It has
/// the first part's shape, and cannot be read until a policy has joined it.
class Unjoined final : public Entry {
 public:
  Unjoined(std::vector<EntryPtr> parts, std::string origin)
      : Entry(parts[0]->dtype, parts[0]->shape, parts[0]->role),
        parts(std::move(parts)),
        origin_(std::move(origin)) {}

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override;
  std::string defect() const override;

  const std::vector<EntryPtr> parts;

 private:
  std::string origin_;
};

/// One tree from those of the tensor-parallel ranks, which have the same tensors. Those become
/// Unjoined, but for scalars, which must be equal. Plain values are the first rank's.
Value pair_parts(std::span<const Value> roots, const std::string& origin,
                 std::vector<Equality>& equalities);

}  // namespace shardwright
