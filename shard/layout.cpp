#include "shard/layout.h"

#include "shard/geometry.h"

namespace shardwright {

void Slot::append_range(std::int64_t begin, std::int64_t end, std::vector<Slot>& slots) const {
  const std::int64_t element = size_of(entry->dtype);
  for (Box& part : boxes_of_range(box, begin / element, end / element)) {
    slots.push_back({entry, std::move(part)});
  }
}

}  // namespace shardwright
