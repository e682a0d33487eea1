#pragma once

#include <map>
#include <mutex>

#include "runtime/engine/local/engine.h"

namespace shardwright {

/// The bytes of payload in a file.
std::int64_t payload_size(const FileLayout& layout);

/// Writes one rank's part of the payload of a file, with its checksums.
class FileFiller {
 public:
  /// What this rank's bytes add to the CRC-32 of a region that it shares with others. The parts of
  /// all ranks combine by exclusive or.
  struct PartialSum {
    std::vector<std::int64_t> offsets;
    std::uint32_t crc = 0;
  };

  FileFiller(Engine& engine, const FileLayout& layout, OutputFile& file, bool sync)
      : engine_(engine), layout_(layout), file_(file), sync_(sync) {}

  /// Bytes `begin` to `end` of the payload, counted through the regions. Both bounds move back to a
  /// block's start, so adjacent shares never split one.
  void write_share(std::int64_t begin, std::int64_t end);
  /// The boxes that `boxes_of` picks from each tensor, where slots are whole tensors without
  /// blocks.
  void write_boxes(const std::function<std::vector<Box>(const Entry&)>& boxes_of);
  /// The sums that this rank could not complete and write alone.
  std::vector<PartialSum> partial_sums() const;

 private:
  struct Sum {
    std::uint32_t crc = 0;
    std::int64_t bytes = 0;
  };

  /// `at` counts from the start of the region, which has `size` bytes. Thread-safe.
  void write(const Region& region, std::int64_t size, std::int64_t at,
             std::span<const std::byte> bytes);
  /// An extent that writes `part`, run by run, into a box that starts at `at`.
  Extent scattered(const Region& region, std::int64_t size, std::int64_t at, const Box& whole,
                   const Slot& part);
  void sum_blocks(const Checksum& checksum, std::int64_t offset, std::span<const std::byte> bytes);
  /// Adds a share to an open sum of `size` bytes, and gives the sum if that was the last.
  template <class Key>
  std::optional<std::uint32_t> complete(std::map<Key, Sum>& open, Key key, Sum share,
                                        std::int64_t size);

  Engine& engine_;
  const FileLayout& layout_;
  OutputFile& file_;
  bool sync_;
  std::mutex mutex_;
  std::map<const Region*, Sum> open_sums_;
  std::map<std::int64_t, Sum> open_blocks_;
};

}  // namespace shardwright
