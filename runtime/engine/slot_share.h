#pragma once

#include <optional>
#include <vector>

#include "runtime/group/communicator.h"
#include "shard/layout.h"

namespace shardwright {

/// Walks one rank's share of the bytes of some slots, which all ranks list alike.
class SlotShare {
 public:
  /// Elements `begin` to `end` of a slot, in row-major order.
  struct Stretch {
    std::size_t slot = 0;
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };

  /// `slots` must outlive it.
  SlotShare(const std::vector<Slot>& slots, const Communicator& group);

  /// The bytes of all slots.
  std::int64_t total() const { return total_; }
  /// The next stretch, of at most `most(slot)` elements.
  std::optional<Stretch> next(const std::function<std::int64_t(std::size_t)>& most);

 private:
  const std::vector<Slot>& slots_;
  std::int64_t total_ = 0;
  // From the start of the present slot.
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
  std::size_t slot_ = 0;
};

}  // namespace shardwright
