#pragma once

#include <functional>

#include "runtime/engine/local/batch.h"
#include "runtime/jobs/write/stretches.h"

// Which batches make up a rank's part of the payload of a file. The layout must outlive them.
namespace shardwright {

/// Where some bytes belong in a region of a file.
struct PlaceInRegion {
  const Region* region = nullptr;
  std::int64_t region_size = 0;
  /// From the start of the region.
  std::int64_t at = 0;
};

/// Takes a run of payload. Called on any thread.
using WriteRun = std::function<void(const PlaceInRegion&, std::span<const std::byte>)>;

/// The bytes of payload in a file.
std::int64_t payload_size(const FileLayout& layout);

/// The payload of a file, counted through its regions.
class PayloadMap {
 public:
  explicit PayloadMap(const FileLayout& layout);

  std::int64_t offset_of(const PlaceInRegion& place) const {
    return starts_[place.region - layout_.regions.data()] + place.at;
  }
  /// Bytes `begin` to `end`. Both bounds move back to a block's start, so adjacent shares never
  /// split one.
  ByteRange share(std::int64_t begin, std::int64_t end) const;
  /// The ranges are whole elements. The result may outlive this.
  BatchSource batches(std::span<const ByteRange> ranges, const WriteRun& write) const;

 private:
  std::size_t region_at(std::int64_t offset) const;

  const FileLayout& layout_;
  /// Of each region, and then the end of the last.
  std::vector<std::int64_t> starts_{0};
};

/// Those of PayloadMap::share(), without the ranges that are `kept`.
BatchSource batches_of_share(const FileLayout& layout, std::int64_t begin, std::int64_t end,
                             const WriteRun& write, std::span<const ByteRange> kept = {});

std::vector<const Region*> regions_in_order(const FileLayout& layout);

/// The elements of some regions, which are in order, that have a byte from offset `begin` to `end`
/// of the file. Runs come at most `window` bytes out of order.
BatchSource batches_of_range(std::span<const Region* const> regions, std::int64_t begin,
                             std::int64_t end, std::int64_t window, const WriteRun& write);

/// The boxes that `boxes_of` picks from each tensor, where slots are whole tensors without blocks.
BatchSource batches_of_boxes(const FileLayout& layout,
                             const std::function<std::vector<Box>(const Entry&)>& boxes_of,
                             const WriteRun& write);

}  // namespace shardwright
