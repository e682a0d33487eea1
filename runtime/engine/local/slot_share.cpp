#include "runtime/engine/local/slot_share.h"

#include <algorithm>

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {

std::vector<Slot> SlotShare::Stretch::of(const Slot& whole, std::vector<Slot> boxes) const {
  const std::int64_t element = size_of(whole.entry->dtype);
  whole.append_range(begin * element, end * element, boxes);
  return boxes;
}

SlotShare::SlotShare(const std::vector<Slot>& slots, int rank, int ranks) : slots_(slots) {
  for (const Slot& slot : slots) {
    if (__builtin_add_overflow(total_, slot.nbytes(), &total_))
      fail<FormatError>("the tensors have over 2^63 bytes");
  }
  begin_ = share_start(total_, ranks, rank);
  end_ = share_start(total_, ranks, rank + 1);
}

std::optional<SlotShare::Stretch> SlotShare::next(
    std::int64_t most, const std::function<std::int64_t(std::size_t)>& extra) {
  for (; slot_ < slots_.size() && end_ > 0; ++slot_) {
    // An element goes to the rank that has its last byte.
    const std::int64_t element = size_of(slots_[slot_].entry->dtype);
    const std::int64_t size = slots_[slot_].nbytes();
    const std::int64_t first = std::max<std::int64_t>(begin_, 0) / element;
    const std::int64_t last = std::min(end_, size) / element;
    if (first < last) {
      const std::int64_t count = most / (element + (extra ? extra(slot_) : 0));
      const Stretch stretch{slot_, first, std::min(last, first + count)};
      begin_ = stretch.end * element;
      return stretch;
    }
    begin_ -= size;
    end_ -= size;
  }
  return std::nullopt;
}

}  // namespace shardwright
