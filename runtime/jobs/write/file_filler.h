#pragma once

#include <map>
#include <mutex>

#include "formats/store/store.h"
#include "runtime/jobs/write/payload_batches.h"

namespace shardwright {

/// Parts of CRC-32s by their offsets in a file. The parts of one sum combine by exclusive or.
using SumParts = std::map<std::int64_t, std::uint32_t>;

/// Writes runs of payload into a file, in any order, and each checksum once it is complete.
class FileFiller {
 public:
  /// Gives the CRC-32 of `size` bytes at `offset` of the file, continuing from `before`.
  using SumOf =
      std::function<std::uint32_t(std::int64_t offset, std::int64_t size, std::uint32_t before)>;

  FileFiller(OutputFile& file, bool sync) : FileFiller(&file, file, sync) {}
  /// One that writes only the checksums.
  static FileFiller of_sums(OutputFile& file) { return {nullptr, file, false}; }

  /// For the batches that are to fill the file. This must outlive them.
  WriteRun writer() { return std::bind_front(&FileFiller::write, this); }
  /// Counts a run in the checksums, without its bytes. What it asks of `sum_of`, and in which
  /// order, depends on the arguments alone.
  void add_to_sums(const PlaceInRegion& place, std::int64_t count, const SumOf& sum_of);
  /// This rank's parts of the sums of regions and blocks that it shares with other ranks.
  SumParts partial_sums() const;

 private:
  struct Sum {
    std::uint32_t crc = 0;
    std::int64_t bytes = 0;
  };
  FileFiller(OutputFile* file, OutputFile& sums, bool sync)
      : file_(file), sums_(sums), sync_(sync) {}

  void write(const PlaceInRegion& place, std::span<const std::byte> bytes);
  void sum_blocks(const Checksum& checksum, std::int64_t offset, std::int64_t stop,
                  const SumOf& sum_of);
  /// Adds a share to an open sum of `size` bytes, and gives the sum if that was the last.
  template <class Key>
  std::optional<std::uint32_t> complete(std::map<Key, Sum>& open, Key key, Sum share,
                                        std::int64_t size);

  OutputFile* file_;
  OutputFile& sums_;
  bool sync_;
  std::mutex mutex_;
  std::map<const Region*, Sum> open_sums_;
  std::map<std::int64_t, Sum> open_blocks_;  // By the place of the sum.
};

}  // namespace shardwright
