#pragma once

#include <optional>
#include <vector>

#include "shard/layout.h"

namespace shardwright {

/// Cuts boxes of a tensor whose rows lie across its source's, as a transposed one's do. Written
/// in order, it would need a pass over the source for each batch.
class Tiles {
 public:
  /// Whether these boxes, which are one batch, read so much that scattered writes cost less.
  static bool pay_for(const std::vector<Slot>& batch);

  explicit Tiles(std::vector<Slot> boxes = {}) : rest_(std::move(boxes)) {}
  /// A part of at most `most` bytes, until they are used up.
  std::optional<Slot> next(std::int64_t most);

 private:
  std::vector<Slot> rest_;
};

}  // namespace shardwright
