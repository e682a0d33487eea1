#include "formats/common/zip/zip_reader.h"

#include <algorithm>

#include "formats/common/codec/decoder.h"
#include "formats/common/malformed.h"
#include "formats/common/zip/fields.h"
#include "shard/binary.h"
#include "shard/crc.h"

namespace shardwright {
namespace {

using namespace zip_fields;

constexpr std::int64_t kLongestDescriptor = 24;
constexpr std::size_t kCentralHeaderSize = 46;
constexpr std::int64_t kEndSize = 22;
constexpr std::int64_t kEnd64Size = 56;
constexpr std::int64_t kLocatorSize = 20;
constexpr std::int64_t kLongestComment = 0xffff;
constexpr std::uint16_t kEncrypted = 1;
constexpr std::uint16_t kHasDescriptor = 8;

// Holds all that follows the payload of a one-tensor PyTorch archive.
constexpr std::int64_t kFirstTail = 1024;
// Headers this near are read together, with the payload between them.
constexpr std::int64_t kNear = 4096;
constexpr std::int64_t kLongestRead = 1 << 20;

template <class T>
T field(std::string_view bytes, std::size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

[[noreturn]] void corrupt(std::string_view cause) { fail<Malformed>("corrupt zip: {}", cause); }
[[noreturn]] void corrupt(const ZipRecord& record, std::string_view cause) {
  fail<Malformed>("corrupt zip: the record {} {}", quote(record.name), cause);
}

// Replaces the fields that overflowed 32 bits by their values in the zip64 extra field.
void widen(ZipRecord& record, std::string_view extra) {
  std::string_view wide;
  while (extra.size() >= 4) {
    const std::string_view content = extra.substr(4, field<std::uint16_t>(extra, 2));
    if (field<std::uint16_t>(extra, 0) == 1) wide = content;
    extra.remove_prefix(4 + content.size());
  }
  for (std::int64_t* value : {&record.size, &record.stored_size, &record.header_offset}) {
    if (*value != 0xffffffff) continue;
    if (wide.size() < sizeof *value) corrupt(record, "lacks its 64-bit sizes");
    *value = field<std::int64_t>(wide, 0);
    wide.remove_prefix(sizeof *value);
  }
}

// No checksum covers the lengths in a local header, and a wrong one would shift the payload. So the
// payload must end exactly at its descriptor, or else at what follows it.
bool ends_properly(const ZipRecord& record, std::string_view trailer) {
  if (trailer.empty()) return (record.flags & kHasDescriptor) == 0 || record.stored_size == 0;
  // The standard lets the signature go, but then a shift of four bytes would pass.
  return (trailer.size() == 16 || trailer.size() == kLongestDescriptor) &&
         trailer.starts_with(kDescriptor) && field<std::uint32_t>(trailer, 4) == record.crc;
}

}  // namespace

bool is_zip(std::string_view head) {
  return head.starts_with(kLocalHeader) || head.starts_with(kEnd);
}

ZipReader::ZipReader(const ByteSource& bytes, std::int64_t offset, std::int64_t size)
    : bytes_(bytes), begin_(offset), end_(offset + size) {
  read_directory();
  locate_records();
}

void ZipReader::fill(Window& window, std::int64_t begin, std::int64_t end) const {
  window.offset = begin;
  window.bytes.resize(end - begin);
  bytes_.read(begin, writable_bytes_of(window.bytes));
}

std::string_view ZipReader::fetch(std::int64_t offset, std::int64_t size, Window& spare) const {
  if (tail_.holds(offset, size)) return tail_.view(offset, size);
  if (headers_.holds(offset, size)) return headers_.view(offset, size);
  for (const Window& window : front_) {
    if (window.holds(offset, size)) return window.view(offset, size);
  }
  fill(spare, offset, offset + size);
  return spare.bytes;
}

std::int64_t ZipReader::find_end_record() {
  if (end_ - begin_ >= kEndSize) {
    for (const std::int64_t length : {kFirstTail, kEndSize + kLongestComment}) {
      fill(tail_, std::max(begin_, end_ - length), end_);
      const std::size_t found = tail_.bytes.rfind(kEnd, tail_.bytes.size() - kEndSize);
      if (found != std::string::npos) return tail_.offset + static_cast<std::int64_t>(found);
    }
  }
  fail<Malformed>(
      "truncated or corrupt: the zip's directory is missing from the end of its {} bytes",
      end_ - begin_);
}

void ZipReader::read_directory() {
  std::int64_t directory_end = find_end_record();
  const std::string_view end = tail_.view(directory_end, kEndSize);
  std::uint64_t count = field<std::uint16_t>(end, 10);
  std::uint64_t size = field<std::uint32_t>(end, 12);
  std::uint64_t offset = field<std::uint32_t>(end, 16);
  if (constexpr std::int64_t kBoth = kEnd64Size + kLocatorSize; directory_end - begin_ >= kBoth) {
    const std::string_view end64 = fetch(directory_end - kBoth, kBoth, directory_);
    if (end64.starts_with(kEnd64) && end64.substr(kEnd64Size).starts_with(kLocator)) {
      directory_end -= kBoth;
      count = field<std::uint64_t>(end64, 32);
      size = field<std::uint64_t>(end64, 40);
      offset = field<std::uint64_t>(end64, 48);
    }
  }
  const auto before = static_cast<std::uint64_t>(directory_end - begin_);
  if (offset > before || size != before - offset || count > size / kCentralHeaderSize) {
    fail<Malformed>("truncated or corrupt: the zip's directory is not where its end record says");
  }
  if (count > kMostRecords)
    fail<Malformed>("the zip has {} records; the limit is {}", count, kMostRecords);
  directory_offset_ = begin_ + static_cast<std::int64_t>(offset);
  // A header is at most its name, extra field and comment longer than its fixed part.
  if (size > count * (kCentralHeaderSize + 3 * kLongestComment))
    corrupt("its directory is too long");

  std::string_view directory =
      fetch(directory_offset_, directory_end - directory_offset_, directory_);
  records_.reserve(count);
  while (records_.size() < count) add_record(directory, directory_end);
  if (!directory.empty()) corrupt("its directory has more records than it counts");
  const auto earlier = [](const ZipRecord& a, const ZipRecord& b) {
    return a.header_offset < b.header_offset;
  };
  if (!std::is_sorted(records_.begin(), records_.end(), earlier)) {
    std::sort(records_.begin(), records_.end(), earlier);
  }
}

void ZipReader::add_record(std::string_view& directory, std::int64_t directory_end) {
  if (directory.size() < kCentralHeaderSize || !directory.starts_with(kCentralHeader)) {
    corrupt("its directory is damaged");
  }
  const std::size_t name_size = field<std::uint16_t>(directory, 28);
  const std::size_t extra_size = field<std::uint16_t>(directory, 30);
  const std::size_t size =
      kCentralHeaderSize + name_size + extra_size + field<std::uint16_t>(directory, 32);
  if (size > directory.size()) corrupt("its directory is damaged");
  ZipRecord& record = records_.emplace_back();
  record.name = directory.substr(kCentralHeaderSize, name_size);
  record.flags = field<std::uint16_t>(directory, 8);
  record.method = field<std::uint16_t>(directory, 10);
  record.crc = field<std::uint32_t>(directory, 16);
  record.crc_offset = directory_end - std::ssize(directory) + 16;
  record.stored_size = field<std::uint32_t>(directory, 20);
  record.size = field<std::uint32_t>(directory, 24);
  record.header_offset = field<std::uint32_t>(directory, 42);
  widen(record, directory.substr(kCentralHeaderSize + name_size, extra_size));
  directory.remove_prefix(size);

  if ((record.flags & kEncrypted) != 0) {
    fail<Malformed>("the zip record {} is encrypted", quote(record.name));
  }
  const std::int64_t room = directory_offset_ - begin_ - kLocalHeaderSize - std::ssize(record.name);
  if (record.header_offset < 0 || record.header_offset > room || record.stored_size < 0 ||
      record.stored_size > room - record.header_offset || record.size < 0) {
    corrupt(record, "lies outside the archive");
  }
  if (record.method == ZipRecord::kStored && record.size != record.stored_size) {
    corrupt(record, "has two different sizes");
  }
  record.header_offset += begin_;
  has_checksums_ = has_checksums_ || record.crc != 0;
}

// The bytes around the start of record `index`: room for a descriptor, its local header and its
// name. After the last record, just the room for a descriptor.
std::string_view ZipReader::fetch_boundary(std::size_t index) {
  const auto begin_of = [&](std::size_t i) {
    const std::int64_t start = i < records_.size() ? records_[i].header_offset : directory_offset_;
    return std::max(begin_, start - kLongestDescriptor);
  };
  const auto end_of = [&](std::size_t i) {
    if (i == records_.size()) return directory_offset_;
    return records_[i].header_offset + kLocalHeaderSize + std::ssize(records_[i].name);
  };
  const std::int64_t begin = begin_of(index);
  const std::int64_t size = end_of(index) - begin;
  if (tail_.holds(begin, size)) return tail_.view(begin, size);
  if (headers_.holds(begin, size)) return headers_.view(begin, size);
  // Headers lie all over the file, so many are asked for at once: slow storage then answers them
  // together.
  if (next_headers_.empty()) {
    std::vector<ByteSource::Request> requests;
    for (std::int64_t total = 0; index <= records_.size() && total < kLongestRead &&
                                 !tail_.holds(begin_of(index), end_of(index) - begin_of(index));) {
      const std::int64_t from = begin_of(index);
      std::int64_t end = end_of(index);
      while (++index <= records_.size() && begin_of(index) - end <= kNear &&
             begin_of(index) - from <= kLongestRead)
        end = std::max(end, end_of(index));
      next_headers_.push_back({from, std::string(end - from, '\0')});
      requests.emplace_back(from, writable_bytes_of(next_headers_.back().bytes));
      total += end - from;
    }
    bytes_.read_all(requests);
  }
  if (!headers_.bytes.empty() && front_.size() < 2) front_.push_back(std::move(headers_));
  headers_ = std::move(next_headers_.front());
  next_headers_.pop_front();
  if (!headers_.holds(begin, size)) corrupt("its records overlap");
  return headers_.view(begin, size);
}

void ZipReader::locate_records() {
  for (std::size_t i = 0; i <= records_.size(); ++i) {
    const std::int64_t start = i < records_.size() ? records_[i].header_offset : directory_offset_;
    const std::int64_t lead = std::min(kLongestDescriptor, start - begin_);
    const std::string_view boundary = fetch_boundary(i);
    if (i > 0) {
      const ZipRecord& previous = records_[i - 1];
      const std::int64_t gap = start - (previous.data_offset + previous.stored_size);
      if (gap < 0 || gap > lead || !ends_properly(previous, boundary.substr(lead - gap, gap))) {
        corrupt(previous, "does not end where its headers say");
      }
    }
    if (i == records_.size()) break;
    ZipRecord& record = records_[i];
    const std::string_view header = boundary.substr(lead);
    if (!header.starts_with(kLocalHeader) || field<std::uint16_t>(header, 8) != record.method ||
        field<std::uint16_t>(header, 26) != record.name.size() ||
        header.substr(kLocalHeaderSize) != record.name) {
      corrupt(record, "has a local header that differs from the directory");
    }
    record.data_offset = start + std::ssize(header) + field<std::uint16_t>(header, 28);
  }
}

std::optional<Encoding> ZipReader::encoding_of(const ZipRecord& record) {
  if (record.method == ZipRecord::kStored) return std::nullopt;
  if (record.method != ZipRecord::kDeflated) {
    fail<Malformed>("the zip record {} is compressed by method {}; only deflate (8) is read",
                    quote(record.name), record.method);
  }
  if (record.size / kHighestDeflateRatio > record.stored_size)
    corrupt(record, "cannot be inflated");
  return Encoding{record.data_offset, record.stored_size, record.size, {Encoding::Step::deflate}};
}

std::string ZipReader::read(const ZipRecord& record) const {
  std::string content;
  if (const auto encoding = encoding_of(record)) {
    if (record.size > most_expanded(record.stored_size)) {
      fail<Malformed>("the zip record {} inflates from {} to {} bytes; the limit is {}",
                      quote(record.name), record.stored_size, record.size,
                      most_expanded(record.stored_size));
    }
    content.resize(record.size);
    try {
      DecodedBytes(bytes_, *encoding).read(0, writable_bytes_of(content));
    } catch (const Malformed&) {
      corrupt(record, "cannot be inflated");
    }
  } else {
    Window spare;
    const std::string_view stored = fetch(record.data_offset, record.stored_size, spare);
    content = spare.bytes.empty() ? std::string(stored) : std::move(spare.bytes);
  }
  if (const std::uint32_t crc = crc32_of(bytes_of(content)); has_checksums_ && crc != record.crc) {
    corrupt(record,
            fmt::format("has the checksum {:08x}, but {:08x} is expected", crc, record.crc));
  }
  return content;
}

}  // namespace shardwright
