#include "runtime/jobs/write/file_filler.h"

#include <algorithm>

#include "shard/binary.h"
#include "shard/crc.h"

namespace shardwright {
namespace {

// Starting the disk on less would only make it write pages twice.
constexpr std::int64_t kLeastStarted = std::int64_t{256} << 10;

}  // namespace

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

void FileFiller::sum_blocks(const Checksum& checksum, std::int64_t offset, std::int64_t stop,
                            const SumOf& sum_of) {
  const std::int64_t block = checksum.block_size;
  // Only the first and the last block can be left open, so the sums that are ready are neighbours.
  std::vector<std::uint32_t> sums;
  std::int64_t first = 0;
  while (offset < stop) {
    const std::int64_t begin = offset - (offset - checksum.begin) % block;
    const std::int64_t end = std::min(begin + block, checksum.end);
    const std::int64_t size = std::min(end, stop) - offset;
    std::optional crc =
        sum_of(offset, size, offset == begin ? block_crc(checksum.salt, begin, {}) : 0);
    offset += size;
    if (size < end - begin) {
      const Sum share{crc32_join(*crc, 0, end - offset), size};
      const std::int64_t place = checksum.table_offset + (begin - checksum.begin) / block * 4;
      crc = complete(open_blocks_, place, share, end - begin);
    }
    if (!crc) continue;
    if (sums.empty()) first = (begin - checksum.begin) / block;
    sums.push_back(*crc);
  }
  if (!sums.empty()) sums_.write(checksum.table_offset + first * 4, std::as_bytes(std::span(sums)));
}

void FileFiller::add_to_sums(const PlaceInRegion& place, std::int64_t count, const SumOf& sum_of) {
  const Region& region = *place.region;
  const std::int64_t size = place.region_size;
  const std::int64_t offset = region.offset + place.at;
  if (region.checksum.kind == Checksum::Kind::blocks)
    sum_blocks(region.checksum, offset, offset + count, sum_of);
  if (region.crc_offsets.empty()) return;

  // The CRC of a whole is the exclusive or of those of its runs, each shifted past what follows it.
  const std::uint32_t own = sum_of(offset, count, place.at == 0 ? region.crc_before : 0);
  const Sum share{crc32_join(own, 0, size - place.at - count), count};
  if (const auto crc = complete(open_sums_, &region, share, size)) {
    for (const std::int64_t at : region.crc_offsets) sums_.write(at, bytes_of(object_bytes(*crc)));
  }
}

void FileFiller::write(const PlaceInRegion& place, std::span<const std::byte> bytes) {
  const std::int64_t offset = place.region->offset + place.at;
  const std::int64_t count = std::ssize(bytes);
  add_to_sums(place, count, [&](std::int64_t at, std::int64_t size, std::uint32_t before) {
    return crc32_of(bytes.subspan(at - offset, size), before);
  });
  if (file_ == nullptr) return;
  file_->write(offset, bytes);
  if (sync_ && count >= kLeastStarted) file_->start_sync(offset, count);
}

SumParts FileFiller::partial_sums() const {
  SumParts sums;
  for (const auto& [region, sum] : open_sums_) {
    for (const std::int64_t offset : region->crc_offsets) sums.emplace(offset, sum.crc);
  }
  for (const auto& [offset, sum] : open_blocks_) sums.emplace(offset, sum.crc);
  return sums;
}

}  // namespace shardwright
