#include "runtime/engine/slot_share.h"

#include <algorithm>

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {

SlotShare::SlotShare(const std::vector<Slot>& slots, const Communicator& group) : slots_(slots) {
  for (const Slot& slot : slots) {
    if (__builtin_add_overflow(total_, slot.nbytes(), &total_))
      fail<FormatError>("the tensors have over 2^63 bytes");
  }
  begin_ = share_start(total_, group.size(), group.rank());
  end_ = share_start(total_, group.size(), group.rank() + 1);
}

std::optional<SlotShare::Stretch> SlotShare::next(
    const std::function<std::int64_t(std::size_t)>& most) {
  for (; slot_ < slots_.size() && end_ > 0; ++slot_) {
    // An element goes to the rank that has its last byte.
    const std::int64_t element = size_of(slots_[slot_].entry->dtype);
    const std::int64_t size = slots_[slot_].nbytes();
    const std::int64_t first = std::max<std::int64_t>(begin_, 0) / element;
    const std::int64_t last = std::min(end_, size) / element;
    if (first < last) {
      const Stretch stretch{slot_, first, std::min(last, first + most(slot_))};
      begin_ = stretch.end * element;
      return stretch;
    }
    begin_ -= size;
    end_ -= size;
  }
  return std::nullopt;
}

}  // namespace shardwright
