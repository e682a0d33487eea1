#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "shard/layout.h"

namespace shardwright {

/// Walks the bytes of some slots, or one rank's share of them if all ranks list them alike.
class SlotShare {
 public:
  /// Elements `begin` to `end` of the slot with this number, in row-major order.
  struct Stretch {
    std::size_t slot = 0;
    std::int64_t begin = 0;
    std::int64_t end = 0;

    /// Appends those elements of `whole` to `boxes`. It is that slot, or one of the same shape.
    std::vector<Slot> of(const Slot& whole, std::vector<Slot> boxes = {}) const;
  };

  /// `slots` must outlive it.
  explicit SlotShare(const std::vector<Slot>& slots, int rank = 0, int ranks = 1);

  /// The bytes of all slots.
  std::int64_t total() const { return total_; }
  /// The next stretch, of at most `most` bytes. If the caller needs more room for each element of a
  /// slot than its own size, `extra(slot)` says how much more.
  std::optional<Stretch> next(std::int64_t most,
                              const std::function<std::int64_t(std::size_t)>& extra = {});

 private:
  const std::vector<Slot>& slots_;
  std::int64_t total_ = 0;
  // What is left of the share, in bytes from the start of the present slot.
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
  std::size_t slot_ = 0;
};

}  // namespace shardwright
