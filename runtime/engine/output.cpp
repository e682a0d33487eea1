#include "runtime/engine/output.h"

#include <algorithm>
#include <deque>

#include "shard/crc.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// A multiple of every element size.
constexpr std::int64_t kPage = 4096;

std::int64_t region_size(const Region& region) {
  std::int64_t size = 0;
  for (const Slot& slot : region.slots) size += slot.nbytes();
  return size;
}

void write_with_sums(const Checksum& checksum, std::int64_t offset,
                     std::span<const std::byte> bytes, OutputFile& file) {
  if (checksum.kind == Checksum::Kind::blocks) {
    const std::int64_t block = checksum.block_size;
    std::vector<std::uint32_t> sums;
    for (std::int64_t at = 0; at < std::ssize(bytes); at += block) {
      sums.push_back(block_crc(checksum.salt, offset + at,
                               bytes.subspan(at, std::min(block, std::ssize(bytes) - at))));
    }
    file.write(checksum.table_offset + (offset - checksum.begin) / block * 4,
               std::as_bytes(std::span(sums)));
  }
  file.write(offset, bytes);
}

void write_region(Engine& engine, const Region& region, std::int64_t begin, std::int64_t end,
                  OutputFile& file, bool sync) {
  auto slot = region.slots.begin();
  std::int64_t slot_begin = 0;
  engine.stream([&]() -> std::optional<Extent> {
    if (begin >= end) return std::nullopt;
    const std::int64_t offset = region.offset + begin;
    Extent extent{{}, [&region, &file, offset, sync](std::span<const std::byte> bytes) {
                    write_with_sums(region.checksum, offset, bytes, file);
                    if (sync) file.start_sync(offset, std::ssize(bytes));
                  }};
    for (const std::int64_t stop = std::min(begin + engine.extent_size(), end); begin < stop;) {
      const std::int64_t slot_end = slot_begin + slot->nbytes();
      if (slot_end <= begin) {
        slot_begin = slot_end;
        ++slot;
        continue;
      }
      const std::int64_t until = std::min(stop, slot_end);
      slot->append_range(begin - slot_begin, until - slot_begin, extent.slots);
      begin = until;
    }
    return extent;
  });
}

// Writes the row-major bytes of a box into their places in a whole tensor at `offset`.
void scatter(const Slot& slot, std::int64_t offset, std::span<const std::byte> bytes,
             OutputFile& file) {
  const Shape& shape = slot.entry->shape;
  const Strides strides = row_major_strides(shape, size_of(slot.entry->dtype));
  std::size_t outer_dims = shape.size();
  std::int64_t run = size_of(slot.entry->dtype);
  while (outer_dims > 0) {
    run *= slot.box.shape[--outer_dims];
    if (slot.box.shape[outer_dims] != shape[outer_dims]) break;
  }
  for (std::int64_t index = 0; index * run < std::ssize(bytes); ++index) {
    std::int64_t place = offset + dot(slot.box.offset, strides);
    std::int64_t rest = index;
    for (std::size_t d = outer_dims; d-- > 0; rest /= slot.box.shape[d]) {
      place += rest % slot.box.shape[d] * strides[d];
    }
    file.write(place, bytes.subspan(index * run, run));
  }
}

}  // namespace

std::int64_t payload_size(const FileLayout& layout) {
  std::int64_t size = 0;
  for (const Region& region : layout.regions) size += region_size(region);
  return size;
}

void write_share(Engine& engine, const FileLayout& layout, std::int64_t begin, std::int64_t end,
                 OutputFile& file, bool sync) {
  for (const Region& region : layout.regions) {
    const std::int64_t size = region_size(region);
    const std::int64_t unit = std::max(region.checksum.block_size, kPage);
    const auto bound = [&](std::int64_t at) {
      return at >= size ? size : std::max<std::int64_t>(at, 0) / unit * unit;
    };
    if (bound(begin) < bound(end))
      write_region(engine, region, bound(begin), bound(end), file, sync);
    begin -= size;
    end -= size;
  }
}

void write_boxes(Engine& engine, const FileLayout& layout,
                 const std::function<std::vector<Box>(const Entry&)>& boxes_of, OutputFile& file) {
  std::deque<std::pair<Slot, std::int64_t>> cuts;
  for (const Region& region : layout.regions) {
    std::int64_t offset = region.offset;
    for (const Slot& whole : region.slots) {
      std::vector<Slot> parts;
      for (Box& box : boxes_of(*whole.entry)) {
        const Slot own{whole.entry, std::move(box)};
        for (std::int64_t at = 0; at < own.nbytes(); at += engine.extent_size()) {
          own.append_range(at, std::min(at + engine.extent_size(), own.nbytes()), parts);
        }
      }
      for (Slot& part : parts) cuts.emplace_back(std::move(part), offset);
      offset += whole.nbytes();
    }
  }
  engine.stream([&]() -> std::optional<Extent> {
    if (cuts.empty()) return std::nullopt;
    Extent extent{{cuts.front().first},
                  [cut = cuts.front(), &file](std::span<const std::byte> bytes) {
                    scatter(cut.first, cut.second, bytes, file);
                  }};
    cuts.pop_front();
    return extent;
  });
}

}  // namespace shardwright
