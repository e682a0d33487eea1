#pragma once

// formats/common/zip/ reads and lays out zip archives, such as torch.save's and NumPy's. It may use
// codec/. It deals in offsets only, so that a rank can read or write its part of a record without
// the rest. Start with ZipReader, below.

#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shard/piece.h"

namespace shardwright {

/// Whether `head` starts as a zip archive does.
bool is_zip(std::string_view head);

/// The most members that an archive may have.
inline constexpr std::int64_t kMostRecords = 1 << 22;

/// A member of a zip archive. Offsets are those of the file, not of the archive within it.
struct ZipRecord {
  static constexpr std::uint16_t kStored = 0;
  static constexpr std::uint16_t kDeflated = 8;

  std::string_view name;
  std::uint16_t flags = 0;
  std::uint16_t method = kStored;
  std::uint32_t crc = 0;
  std::int64_t size = 0;
  std::int64_t stored_size = 0;
  std::int64_t header_offset = 0;
  std::int64_t data_offset = 0;
  /// Where the directory has `crc`.
  std::int64_t crc_offset = 0;
};

/// The structure of a zip or zip64 archive that fills a range of a file. Faults are Malformed.
class ZipReader {
 public:
  /// Reads the central directory and checks each local header against it, so that a record's
  /// position can be trusted without its checksum. A small archive takes two reads.
  ZipReader(const ByteSource& bytes, std::int64_t offset, std::int64_t size);
  ZipReader(const ZipReader&) = delete;
  ZipReader& operator=(const ZipReader&) = delete;

  /// In the file's order.
  std::span<const ZipRecord> records() const { return records_; }
  /// False if the writer left all checksums zero, as PyTorch can.
  bool has_checksums() const { return has_checksums_; }
  /// How to decode a record; nothing if it is stored as it is.
  static std::optional<Encoding> encoding_of(const ZipRecord& record);
  /// A record's content, inflated and verified.
  std::string read(const ZipRecord& record) const;

 private:
  struct Window {
    std::int64_t offset = 0;
    std::string bytes;

    bool holds(std::int64_t at, std::int64_t size) const {
      return at >= offset && at + size <= offset + static_cast<std::int64_t>(bytes.size());
    }
    std::string_view view(std::int64_t at, std::int64_t size) const {
      return std::string_view(bytes).substr(at - offset, size);
    }
  };

  void fill(Window& window, std::int64_t begin, std::int64_t end) const;
  /// Bytes that a window holds, or else that are read into `spare`.
  std::string_view fetch(std::int64_t offset, std::int64_t size, Window& spare) const;
  std::int64_t find_end_record();
  void read_directory();
  void add_record(std::string_view& directory, std::int64_t directory_end);
  std::string_view fetch_boundary(std::size_t index);
  void locate_records();

  const ByteSource& bytes_;
  std::int64_t begin_;
  std::int64_t end_;
  std::int64_t directory_offset_ = 0;
  Window tail_;
  Window directory_;
  Window headers_;
  /// The first two that `headers_` has been. torch.save puts its small records there.
  std::vector<Window> front_;
  /// The windows that come after `headers_`, once they have been read.
  std::deque<Window> next_headers_;
  std::vector<ZipRecord> records_;
  bool has_checksums_ = false;
};

}  // namespace shardwright
