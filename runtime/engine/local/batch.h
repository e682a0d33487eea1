#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "shard/layout.h"

namespace shardwright {

/// A few boxes of tensors, which the engine reads into a buffer and hands to a consumer. Streaming
/// in batches is how a job goes over any amount of payload in flat memory.
struct Batch {
  /// They lie end to end in the buffer, each row-major.
  std::vector<Slot> slots;
  /// Called on any thread. The bytes last for the call. Without it they are only read and verified.
  std::function<void(std::span<const std::byte>)> consume;

  std::int64_t nbytes() const;
};

/// Gives the next batch, of at most `most` bytes, or none at the end. `most` is a power of two, and
/// may differ from call to call. One thread calls at a time. A source holds its position by value,
/// so a copy of it gives the same boxes again.
using BatchSource = std::function<std::optional<Batch>(std::int64_t most)>;

/// Batches that leave in `sums` the CRC-32 of each slot's row-major bytes. Both arguments must
/// outlive the result.
BatchSource sum_slots(const std::vector<Slot>& slots, std::vector<std::uint32_t>& sums);

}  // namespace shardwright
