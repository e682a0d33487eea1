#include "formats/common/zip/zip_writer.h"

#include <algorithm>

#include "formats/common/zip/fields.h"
#include "formats/common/zip/zip_reader.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using namespace zip_fields;

constexpr std::int64_t kAlignment = 64;
constexpr std::int64_t kOverflow = 0xffffffff;
constexpr std::int64_t kLocalCrcOffset = 14;
constexpr std::int64_t kCentralCrcOffset = 16;
constexpr std::uint16_t kZip64Version = 45;
constexpr std::uint16_t kNameIsUtf8 = 1 << 11;
constexpr std::uint16_t kFirstOfJanuary1980 = 0x21;

template <class T>
std::string field(std::int64_t value) {
  return encode_fixed(static_cast<T>(value));
}
std::string u16(std::int64_t value) {
  return field<std::uint16_t>(std::min<std::int64_t>(value, 0xffff));
}
std::string u32(std::int64_t value) { return field<std::uint32_t>(std::min(value, kOverflow)); }
std::string u64(std::int64_t value) { return field<std::uint64_t>(value); }

std::string zip64_extra(std::initializer_list<std::int64_t> values) {
  std::string wide;
  for (const std::int64_t value : values) {
    if (value >= kOverflow) wide += u64(value);
  }
  return wide.empty() ? wide : u16(1) + u16(std::ssize(wide)) + wide;
}

// From the version needed to the length of the extra field, as both kinds of header have them.
std::string common_fields(std::string_view name, std::int64_t size, std::uint32_t crc,
                          std::string_view extra) {
  const bool is_ascii = std::ranges::all_of(name, [](unsigned char byte) { return byte < 0x80; });
  return u16(kZip64Version) + u16(is_ascii ? 0 : kNameIsUtf8) + u16(0) + u16(0) +
         u16(kFirstOfJanuary1980) + u32(crc) + u32(size) + u32(size) + u16(std::ssize(name)) +
         u16(std::ssize(extra));
}

}  // namespace

std::int64_t ZipWriter::reserve(const std::string& name, std::int64_t size, std::uint32_t crc) {
  const std::int64_t header_offset = layout_.size - begin_;
  records_.push_back({name, size, crc, header_offset});
  std::string extra = zip64_extra({size, size});
  // "FB" is the field with which PyTorch pads.
  const std::int64_t unpadded =
      header_offset + kLocalHeaderSize + std::ssize(name) + std::ssize(extra) + 4;
  const std::int64_t padding = (kAlignment - unpadded % kAlignment) % kAlignment;
  extra += "FB" + u16(padding) + std::string(padding, 'Z');
  layout_.append(std::string(kLocalHeader) + common_fields(name, size, crc, extra) + name + extra);
  return layout_.skip(size);
}

void ZipWriter::add(const std::string& name, std::string_view content) {
  layout_.size = reserve(name, std::ssize(content), crc32_of(bytes_of(content)));
  layout_.append(content);
}

void ZipWriter::add(const std::string& name, const ByteChain& content) {
  layout_.size = reserve(name, content.size(), content.crc32());
  layout_.append(content);
}

void ZipWriter::add(const std::string& name, const Slot& slot, std::string_view header) {
  const std::uint32_t crc = crc32_of(bytes_of(header));
  layout_.size = reserve(name, std::ssize(header) + slot.nbytes(), crc);
  if (!header.empty()) layout_.append(header);
  const std::int64_t offset = layout_.skip(slot.nbytes());
  if (slot.box.empty()) return;
  records_.back().region = layout_.regions.size();
  layout_.regions.push_back(
      {offset, {slot}, {}, {begin_ + records_.back().header_offset + kLocalCrcOffset}, crc});
}

void ZipWriter::finish() {
  if (std::ssize(records_) > kMostRecords) {
    fail<FormatError>("the state needs a zip of {} records, and only {} can be read back",
                      records_.size(), kMostRecords);
  }
  const std::int64_t directory_offset = layout_.size - begin_;
  for (const Record& record : records_) {
    if (record.region)
      layout_.regions[*record.region].crc_offsets.push_back(layout_.size + kCentralCrcOffset);
    const std::string extra = zip64_extra({record.size, record.size, record.header_offset});
    layout_.append(std::string(kCentralHeader) + u16(kZip64Version) +
                   common_fields(record.name, record.size, record.crc, extra) + u16(0) + u16(0) +
                   u16(0) + u32(0) + u32(record.header_offset) + record.name + extra);
  }
  const std::int64_t end = layout_.size - begin_;
  const std::int64_t count = std::ssize(records_);
  if (count >= 0xffff || end >= kOverflow) {
    layout_.append(std::string(kEnd64) + u64(44) + u16(kZip64Version) + u16(kZip64Version) +
                   u32(0) + u32(0) + u64(count) + u64(count) + u64(end - directory_offset) +
                   u64(directory_offset));
    layout_.append(std::string(kLocator) + u32(0) + u64(end) + u32(1));
  }
  layout_.append(std::string(kEnd) + u16(0) + u16(0) + u16(count) + u16(count) +
                 u32(end - directory_offset) + u32(directory_offset) + u16(0));
}

}  // namespace shardwright
