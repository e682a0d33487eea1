#include "runtime/engine/local/batch.h"

#include <atomic>

#include "runtime/engine/local/slot_share.h"
#include "shard/crc.h"

namespace shardwright {

std::int64_t Batch::nbytes() const {
  std::int64_t size = 0;
  for (const Slot& slot : slots) size += slot.nbytes();
  return size;
}

BatchSource sum_slots(const std::vector<Slot>& slots, std::vector<std::uint32_t>& sums) {
  sums.assign(slots.size(), 0);
  return [&, share = SlotShare(slots)](std::int64_t most) mutable -> std::optional<Batch> {
    const std::optional<SlotShare::Stretch> stretch = share.next(most);
    if (!stretch) return std::nullopt;
    const Slot& slot = slots[stretch->slot];
    const std::int64_t after = slot.nbytes() - stretch->end * size_of(slot.entry->dtype);
    // The CRC of a whole is the exclusive or of those of its parts, each shifted past what follows
    // it. So the batches may finish in any order.
    return Batch{stretch->of(slot), [&sum = sums[stretch->slot], after](auto bytes) {
                   std::atomic_ref(sum) ^= crc32_join(crc32_of(bytes), 0, after);
                 }};
  };
}

}  // namespace shardwright
