#include "runtime/jobs/write/output.h"

#include <algorithm>
#include <deque>

#include "runtime/device/host/tiles.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// A multiple of every element size.
constexpr std::int64_t kPage = 4096;
// Starting the disk on less would only make it write pages twice.
constexpr std::int64_t kLeastStarted = std::int64_t{256} << 10;

std::int64_t region_size(const Region& region) {
  std::int64_t size = 0;
  for (const Slot& slot : region.slots) size += slot.nbytes();
  return size;
}

// Walks a share of a file's payload, an extent at a time.
class ShareCursor {
 public:
  struct Step {
    const Region* region = nullptr;
    std::int64_t region_size = 0;
    std::int64_t at = 0;
    std::vector<Slot> slots;
    /// If set, the one slot is a tile of this one, which starts at `at`.
    const Slot* whole = nullptr;
  };

  ShareCursor(const FileLayout& layout, std::int64_t begin, std::int64_t end)
      : rest_(layout.regions), begin_(begin), end_(end) {}

  std::optional<Step> next(std::int64_t most) {
    if (std::optional<Slot> tile = tiles_.next(most))
      return Step{region_, size_, slot_begin_, {std::move(*tile)}, slot_};
    while (at_ >= stop_) {
      if (rest_.empty() || end_ <= 0) return std::nullopt;
      enter_next_region();
    }
    Step step{region_, size_, at_};
    for (const std::int64_t until = std::min(at_ + most, stop_); at_ < until;) {
      const std::int64_t slot_end = slot_begin_ + slot_->nbytes();
      if (slot_end <= at_) {
        slot_begin_ = slot_end;
        ++slot_;
        continue;
      }
      const std::int64_t cut = std::min(until, slot_end);
      slot_->append_range(at_ - slot_begin_, cut - slot_begin_, step.slots);
      if (cut - at_ == most && Tiles::pay_for(step.slots)) {
        start_tiles(std::min(slot_end, stop_));
        return next(most);
      }
      at_ = cut;
    }
    return step;
  }

 private:
  void start_tiles(std::int64_t end) {
    std::vector<Slot> boxes;
    slot_->append_range(at_ - slot_begin_, end - slot_begin_, boxes);
    tiles_ = Tiles(std::move(boxes));
    at_ = end;
  }

  void enter_next_region() {
    region_ = &rest_.front();
    rest_ = rest_.subspan(1);
    size_ = region_size(*region_);
    const std::int64_t unit = std::max(region_->checksum.block_size, kPage);
    const auto bound = [&](std::int64_t at) {
      return at >= size_ ? size_ : std::max<std::int64_t>(at, 0) / unit * unit;
    };
    at_ = bound(begin_);
    stop_ = bound(end_);
    begin_ -= size_;
    end_ -= size_;
    slot_ = region_->slots.data();
    slot_begin_ = 0;
  }

  std::span<const Region> rest_;
  // From the start of the next region.
  std::int64_t begin_;
  std::int64_t end_;
  // Of the present one.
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
  for (const Region& region : layout.regions) size += region_size(region);
  return size;
}

template <class Key>
std::optional<std::uint32_t> FileFiller::complete(std::map<Key, Sum>& open, Key key, Sum share,
                                                  std::int64_t size) {
  const std::lock_guard lock(mutex_);
  Sum& known = open[key];
  const Sum sum = known = {known.crc ^ share.crc, known.bytes + share.bytes};
  if (sum.bytes < size) return std::nullopt;
  open.erase(key);
  return sum.crc;
}

void FileFiller::sum_blocks(const Checksum& checksum, std::int64_t offset,
                            std::span<const std::byte> bytes) {
  const std::int64_t block = checksum.block_size;
  // Only the first and the last block can be left open, so the sums that are ready are neighbours.
  std::vector<std::uint32_t> sums;
  std::int64_t first = 0;
  while (!bytes.empty()) {
    const std::int64_t begin = offset - (offset - checksum.begin) % block;
    const std::int64_t end = std::min(begin + block, checksum.end);
    const auto part = bytes.first(std::min(end - offset, std::ssize(bytes)));
    std::optional crc = offset == begin ? block_crc(checksum.salt, begin, part) : crc32_of(part);
    offset += std::ssize(part);
    bytes = bytes.subspan(part.size());
    if (std::ssize(part) < end - begin) {
      const Sum share{crc32_join(*crc, 0, end - offset), std::ssize(part)};
      crc = complete(open_blocks_, begin, share, end - begin);
    }
    if (!crc) continue;
    if (sums.empty()) first = (begin - checksum.begin) / block;
    sums.push_back(*crc);
  }
  if (!sums.empty()) file_.write(checksum.table_offset + first * 4, std::as_bytes(std::span(sums)));
}

void FileFiller::write(const Region& region, std::int64_t size, std::int64_t at,
                       std::span<const std::byte> bytes) {
  const std::int64_t offset = region.offset + at;
  const std::int64_t count = std::ssize(bytes);
  if (region.checksum.kind == Checksum::Kind::blocks) sum_blocks(region.checksum, offset, bytes);
  // The CRC of a whole is the exclusive or of those of its runs, each shifted past what follows it.
  const std::uint32_t share =
      region.crc_offsets.empty() ? 0 : crc32_join(crc32_of(bytes), 0, size - at - count);
  file_.write(offset, bytes);
  if (sync_ && count >= kLeastStarted) file_.start_sync(offset, count);
  if (region.crc_offsets.empty()) return;

  if (const auto crc = complete(open_sums_, &region, {share, count}, size)) {
    for (const std::int64_t place : region.crc_offsets)
      file_.write(place, bytes_of(encode_fixed(*crc)));
  }
}

Extent FileFiller::scattered(const Region& region, std::int64_t size, std::int64_t at,
                             const Box& whole, const Slot& part) {
  const auto consume = [=, this, &region](std::span<const std::byte> bytes) {
    const Box box = relative_to(part.box, whole);
    const Strides strides = row_major_strides(whole.shape, size_of(part.entry->dtype));
    std::size_t outer_dims = box.shape.size();
    std::int64_t run = size_of(part.entry->dtype);
    while (outer_dims > 0) {
      run *= box.shape[--outer_dims];
      if (box.shape[outer_dims] != whole.shape[outer_dims]) break;
    }
    for (std::int64_t index = 0; index * run < std::ssize(bytes); ++index) {
      std::int64_t place = dot(box.offset, strides);
      std::int64_t rest = index;
      for (std::size_t d = outer_dims; d-- > 0; rest /= box.shape[d]) {
        place += rest % box.shape[d] * strides[d];
      }
      write(region, size, at + place, bytes.subspan(index * run, run));
    }
  };
  return {{part}, consume};
}

std::vector<FileFiller::PartialSum> FileFiller::partial_sums() const {
  std::vector<PartialSum> sums;
  for (const auto& [region, sum] : open_sums_) sums.push_back({region->crc_offsets, sum.crc});
  return sums;
}

void FileFiller::write_share(std::int64_t begin, std::int64_t end) {
  ShareCursor cursor(layout_, begin, end);
  engine_.stream([&]() -> std::optional<Extent> {
    std::optional<ShareCursor::Step> step = cursor.next(engine_.extent_size());
    if (!step) return std::nullopt;
    if (step->whole != nullptr)
      return scattered(*step->region, step->region_size, step->at, step->whole->box,
                       step->slots[0]);
    return Extent{std::move(step->slots),
                  [this, region = step->region, size = step->region_size, at = step->at](
                      std::span<const std::byte> bytes) { write(*region, size, at, bytes); }};
  });
}

void FileFiller::write_boxes(const std::function<std::vector<Box>(const Entry&)>& boxes_of) {
  std::deque<Extent> extents;
  for (const Region& region : layout_.regions) {
    const std::int64_t size = region_size(region);
    std::int64_t at = 0;
    for (const Slot& whole : region.slots) {
      std::vector<Slot> cuts;
      for (Box& box : boxes_of(*whole.entry)) {
        const Slot own{whole.entry, std::move(box)};
        for (std::int64_t done = 0; done < own.nbytes(); done += engine_.extent_size()) {
          own.append_range(done, std::min(done + engine_.extent_size(), own.nbytes()), cuts);
        }
      }
      for (const Slot& cut : cuts) extents.push_back(scattered(region, size, at, whole.box, cut));
      at += whole.nbytes();
    }
  }
  engine_.stream([&]() -> std::optional<Extent> {
    if (extents.empty()) return std::nullopt;
    Extent extent = std::move(extents.front());
    extents.pop_front();
    return extent;
  });
}

}  // namespace shardwright
