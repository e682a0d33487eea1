#include "formats/dcp/wrapping.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/common/zip/fields.h"

namespace shardwright::dcp {
namespace {

constexpr std::int64_t kLongestWrapping = 4096;
constexpr std::size_t kCrcInLocalHeader = 14;
constexpr std::size_t kCrcSize = sizeof(std::uint32_t);

}  // namespace

void Wrapping::read_around(const Frame& frame, const ByteSource& bytes, char* out) const {
  const Checksum& storage = view_.source.checksum;
  const std::span around(reinterpret_cast<std::byte*>(out), around_.size());
  bytes.read(frame.offset, around.first(storage.begin));
  bytes.read(frame.offset + storage.end, around.subspan(storage.begin));
}

std::optional<Wrapping> Wrapping::of(const Frame& frame, DType dtype, const ByteSource& bytes,
                                     const torch_save::ZipContainer& container,
                                     const StoredView& view) {
  Wrapping made;
  made.dtype_ = dtype;
  made.shape_ = frame.shape;
  made.size_ = frame.size;
  made.view_ = view;
  Checksum& storage = made.view_.source.checksum;
  const std::int64_t payload = storage.end - storage.begin;
  if (storage.kind != Checksum::Kind::whole || frame.size - payload > kLongestWrapping)
    return std::nullopt;
  made.view_.offset -= frame.offset;
  storage.begin -= frame.offset;
  storage.end -= frame.offset;
  made.around_.resize(frame.size - payload);
  made.read_around(frame, bytes, made.around_.data());

  const auto position_of = [&](std::int64_t offset) -> std::size_t {
    return offset - frame.offset - (offset - frame.offset >= storage.end ? payload : 0);
  };
  bool has_storage = false;
  bool has_other_sums = false;
  for (const ZipRecord& record : container.records()) {
    const bool is_storage =
        record.data_offset == frame.offset + storage.begin && record.stored_size == payload;
    if (!is_storage && !record.name.ends_with("/.data/serialization_id")) {
      has_other_sums = has_other_sums || record.crc != 0;
      continue;
    }
    const std::size_t end = position_of(record.data_offset + record.stored_size);
    const bool has_descriptor =
        std::string_view(made.around_).substr(end).starts_with(zip_fields::kDescriptor);
    const SumPlaces places{position_of(record.crc_offset),
                           has_descriptor ? end + zip_fields::kDescriptor.size()
                                          : position_of(record.header_offset) + kCrcInLocalHeader};
    if (is_storage) {
      has_storage = true;
      made.storage_sum_ = places;
    } else {
      made.id_sum_ = places;
      made.id_begin_ = position_of(record.data_offset);
      made.id_size_ = record.stored_size;
    }
  }
  // An archive whose sums are all zero has none, and that must not hang on those that may differ.
  return has_storage && has_other_sums ? std::optional(std::move(made)) : std::nullopt;
}

std::optional<StoredView> Wrapping::resolve(const Frame& frame, DType dtype,
                                            const ByteSource& bytes) const {
  if (frame.size != size_ || dtype != dtype_ || frame.shape != shape_) return std::nullopt;
  std::array<char, kLongestWrapping> found;
  read_around(frame, bytes, found.data());
  std::uint32_t sum = 0;
  std::memcpy(&sum, &found[storage_sum_.listed], kCrcSize);

  const auto excuse = [&](std::size_t at, std::size_t size) { around_.copy(&found[at], size, at); };
  for (const std::optional<SumPlaces>& places : {std::optional(storage_sum_), id_sum_}) {
    if (!places) continue;
    if (std::memcmp(&found[places->listed], &found[places->repeated], kCrcSize) != 0)
      return std::nullopt;
    excuse(places->listed, kCrcSize);
    excuse(places->repeated, kCrcSize);
  }
  excuse(id_begin_, id_size_);
  if (std::string_view(found.data(), around_.size()) != around_) return std::nullopt;

  StoredView view = view_;
  view.offset += frame.offset;
  view.source.checksum.begin += frame.offset;
  view.source.checksum.end += frame.offset;
  view.source.checksum.expected = sum;
  return view;
}

}  // namespace shardwright::dcp
