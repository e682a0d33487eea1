#include "shard/layout.h"

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {

void Slot::append_range(std::int64_t begin, std::int64_t end, std::vector<Slot>& slots) const {
  const std::int64_t element = size_of(entry->dtype);
  for (Box& part : boxes_of_range(box, begin / element, end / element)) {
    slots.push_back({entry, std::move(part)});
  }
}

void FileLayout::append(std::string_view bytes) {
  if (literals.empty() || literals.back().offset + std::ssize(literals.back().bytes) != size)
    literals.push_back({size, {}});
  literals.back().bytes += bytes;
  skip(std::ssize(bytes));
}

std::int64_t FileLayout::skip(std::int64_t bytes) {
  const std::int64_t offset = size;
  if (__builtin_add_overflow(offset, bytes, &size))
    fail<FormatError>("the tensors are too large for a file");
  return offset;
}

}  // namespace shardwright
