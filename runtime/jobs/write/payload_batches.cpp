#include "runtime/jobs/write/payload_batches.h"

#include <algorithm>

#include "runtime/engine/local/slot_share.h"
#include "runtime/jobs/write/tiles.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// A multiple of every element size.
constexpr std::int64_t kPage = 4096;

// Writes `part`, run by run, into the box `whole`, which starts at `start`.
void write_scattered(const Slot& part, std::span<const std::byte> bytes, const Box& whole,
                     const PlaceInRegion& start, const WriteRun& write) {
  const Box box = relative_to(part.box, whole);
  const Strides strides = row_major_strides(whole.shape, size_of(part.entry->dtype));
  std::size_t outer_dims = box.shape.size();
  std::int64_t run = size_of(part.entry->dtype);
  while (outer_dims > 0) {
    run *= box.shape[--outer_dims];
    if (box.shape[outer_dims] != whole.shape[outer_dims]) break;
  }
  for (std::int64_t index = 0; index * run < std::ssize(bytes); ++index) {
    PlaceInRegion place = start;
    place.at += dot(box.offset, strides);
    std::int64_t rest = index;
    for (std::size_t d = outer_dims; d-- > 0; rest /= box.shape[d])
      place.at += rest % box.shape[d] * strides[d];
    write(place, bytes.subspan(index * run, run));
  }
}

Batch scattered_batch(const std::vector<Slot>& parts, const Box& whole, const PlaceInRegion& start,
                      const WriteRun& write) {
  return {parts, [=, &whole](std::span<const std::byte> bytes) {
            for (const Slot& part : parts) {
              write_scattered(part, bytes.first(part.nbytes()), whole, start, write);
              bytes = bytes.subspan(part.nbytes());
            }
          }};
}

// Bytes `begin` to `end` of a region of `size` bytes. They are whole elements.
struct RegionStretch {
  const Region* region = nullptr;
  std::int64_t size = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

// Goes through stretches in order, except in a tensor that is cheaper to take tile by tile.
class StretchCursor {
 public:
  StretchCursor(std::vector<RegionStretch> stretches, std::int64_t window, WriteRun write)
      : stretches_(std::make_shared<const std::vector<RegionStretch>>(std::move(stretches))),
        rest_(*stretches_),
        window_(window),
        write_(std::move(write)) {}

  std::optional<Batch> operator()(std::int64_t most) {
    if (const std::optional<Slot> tile = tiles_.next(most))
      return scattered_batch({*tile}, slot_->box, {region_, size_, slot_begin_}, write_);
    while (at_ >= stop_) {
      if (rest_.empty()) return std::nullopt;
      enter_next_region();
    }
    Batch batch{{}, std::bind_front(write_, PlaceInRegion{region_, size_, at_})};
    for (const std::int64_t until = std::min(at_ + most, stop_); at_ < until;) {
      const std::int64_t slot_end = slot_begin_ + slot_->nbytes();
      if (slot_end <= at_) {
        slot_begin_ = slot_end;
        ++slot_;
        continue;
      }
      const std::int64_t cut = std::min(until, slot_end);
      slot_->append_range(at_ - slot_begin_, cut - slot_begin_, batch.slots);
      if (cut - at_ == most && Tiles::pay_for(batch.slots)) {
        start_tiles(
            at_ + std::min({slot_end - at_, stop_ - at_, std::max(window_ / kPage * kPage, most)}));
        return (*this)(most);
      }
      at_ = cut;
    }
    return batch;
  }

 private:
  void start_tiles(std::int64_t end) {
    std::vector<Slot> boxes;
    slot_->append_range(at_ - slot_begin_, end - slot_begin_, boxes);
    tiles_ = Tiles(std::move(boxes));
    at_ = end;
  }

  void enter_next_region() {
    region_ = rest_.front().region;
    size_ = rest_.front().size;
    at_ = rest_.front().begin;
    stop_ = rest_.front().end;
    rest_ = rest_.subspan(1);
    slot_ = region_->slots.data();
    slot_begin_ = 0;
  }

  std::shared_ptr<const std::vector<RegionStretch>> stretches_;
  std::span<const RegionStretch> rest_;
  std::int64_t window_;
  WriteRun write_;
  // The present region, and places from its start.
  const Region* region_ = nullptr;
  std::int64_t size_ = 0;
  std::int64_t at_ = 0;
  std::int64_t stop_ = 0;
  const Slot* slot_ = nullptr;
  std::int64_t slot_begin_ = 0;
  Tiles tiles_;
};

}  // namespace

std::int64_t payload_size(const FileLayout& layout) {
  std::int64_t size = 0;
  for (const Region& region : layout.regions) size += region.size();
  return size;
}

PayloadMap::PayloadMap(const FileLayout& layout) : layout_(layout) {
  for (const Region& region : layout.regions) starts_.push_back(starts_.back() + region.size());
}

std::size_t PayloadMap::region_at(std::int64_t offset) const {
  return std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
}

ByteRange PayloadMap::share(std::int64_t begin, std::int64_t end) const {
  const auto bound = [&](std::int64_t at) {
    if (at <= 0 || at >= starts_.back()) return std::clamp<std::int64_t>(at, 0, starts_.back());
    const std::size_t region = region_at(at);
    const std::int64_t unit = std::max(layout_.regions[region].checksum.block_size, kPage);
    return at - (at - starts_[region]) % unit;
  };
  return {bound(begin), bound(end)};
}

BatchSource PayloadMap::batches(std::span<const ByteRange> ranges, const WriteRun& write) const {
  std::vector<RegionStretch> stretches;
  for (const auto& [begin, end] : ranges) {
    for (std::size_t i = region_at(begin); i < layout_.regions.size() && starts_[i] < end; ++i) {
      const std::int64_t size = starts_[i + 1] - starts_[i];
      stretches.push_back({&layout_.regions[i], size, std::max<std::int64_t>(begin - starts_[i], 0),
                           std::min(end - starts_[i], size)});
    }
  }
  return StretchCursor(std::move(stretches), layout_.size, write);
}

BatchSource batches_of_share(const FileLayout& layout, std::int64_t begin, std::int64_t end,
                             const WriteRun& write, std::span<const ByteRange> kept) {
  const PayloadMap payload(layout);
  return payload.batches(ranges_without(payload.share(begin, end), kept), write);
}

std::vector<const Region*> regions_in_order(const FileLayout& layout) {
  std::vector<const Region*> regions;
  for (const Region& region : layout.regions) {
    if (!region.slots.empty()) regions.push_back(&region);
  }
  std::ranges::sort(regions, {}, &Region::offset);
  return regions;
}

BatchSource batches_of_range(std::span<const Region* const> regions, std::int64_t begin,
                             std::int64_t end, std::int64_t window, const WriteRun& write) {
  auto next = std::ranges::upper_bound(regions, begin, {}, &Region::offset);
  if (next != regions.begin()) --next;
  std::vector<RegionStretch> stretches;
  for (; next != regions.end() && (*next)->offset < end; ++next) {
    const Region& region = **next;
    const std::int64_t size = region.size();
    const std::int64_t element = size_of(region.slots[0].entry->dtype);
    const std::int64_t first = std::max<std::int64_t>(begin - region.offset, 0) / element;
    const std::int64_t last = (std::min(end - region.offset, size) + element - 1) / element;
    stretches.push_back({&region, size, first * element, last * element});
  }
  return StretchCursor(std::move(stretches), window, write);
}

BatchSource batches_of_boxes(const FileLayout& layout,
                             const std::function<std::vector<Box>(const Entry&)>& boxes_of,
                             const WriteRun& write) {
  const auto own = std::make_shared<std::vector<Slot>>();
  // For each of those, its whole tensor and where that starts.
  std::vector<std::pair<const Box*, PlaceInRegion>> tensors;
  for (const Region& region : layout.regions) {
    PlaceInRegion start{&region, region.size()};
    for (const Slot& whole : region.slots) {
      for (Box& box : boxes_of(*whole.entry)) own->push_back({whole.entry, std::move(box)});
      tensors.resize(own->size(), {&whole.box, start});
      start.at += whole.nbytes();
    }
  }
  return [=, share = SlotShare(*own)](std::int64_t most) mutable -> std::optional<Batch> {
    const std::optional<SlotShare::Stretch> stretch = share.next(most);
    if (!stretch) return std::nullopt;
    const auto& [whole, start] = tensors[stretch->slot];
    return scattered_batch(stretch->of((*own)[stretch->slot]), *whole, start, write);
  };
}

}  // namespace shardwright
