#pragma once

#include <optional>

#include "shard/layout.h"

namespace shardwright {

/// Appends a zip archive to a layout, as zip64 where it must be. Records are stored, with their
/// data at multiples of 64 bytes from the archive's start. The same calls give the same bytes.
class ZipWriter {
 public:
  /// `layout` must outlive the writer, and its size grows with each call.
  explicit ZipWriter(FileLayout& layout) : layout_(layout), begin_(layout.size) {}

  void add(const std::string& name, std::string_view content);
  void add(const std::string& name, const ByteChain& content);
  /// A record of `header` and then payload, whose checksum the engine fills in. The slot may be
  /// empty.
  void add(const std::string& name, const Slot& slot, std::string_view header = {});
  /// A record whose content the caller writes, at the offset that this returns.
  std::int64_t reserve(const std::string& name, std::int64_t size, std::uint32_t crc);
  void finish();

 private:
  struct Record {
    std::string name;
    std::int64_t size = 0;
    std::uint32_t crc = 0;
    std::int64_t header_offset = 0;
    std::optional<std::size_t> region;
  };

  FileLayout& layout_;
  std::int64_t begin_;
  std::vector<Record> records_;
};

}  // namespace shardwright
