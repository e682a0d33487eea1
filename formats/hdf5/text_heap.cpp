#include "formats/hdf5/text_heap.h"

#include <algorithm>
#include <cstring>

#include "shard/fail.h"

namespace shardwright::hdf5 {
namespace {

constexpr const char* kConversionName = "shardwright:reference";
// A collection and each object in it start with 8 bytes and a length, padded to a multiple of 8.
constexpr std::size_t kLengthAt = 8;
constexpr std::size_t kHeaderSize = 16;

// A conversion that changes nothing. It declines all types but ours, such as a host program's.
herr_t keep_reference(hid_t source, hid_t target, H5T_cdata_t* step, std::size_t /*count*/,
                      std::size_t /*stride*/, std::size_t /*background_stride*/, void* /*buffer*/,
                      void* /*background*/, hid_t /*transfer*/) {
  if (step->command != H5T_CONV_INIT) return 0;
  step->need_bkg = H5T_BKG_NO;
  char* tag = H5Tget_tag(target);
  const bool ours = tag != nullptr && std::string_view(tag) == kConversionName;
  H5free_memory(tag);
  return ours && H5Tget_size(source) == H5Tget_size(target) ? 0 : -1;
}

std::uint64_t number_at(std::string_view bytes, std::size_t offset, std::size_t size) {
  std::uint64_t number = 0;
  std::memcpy(&number, bytes.data() + offset, size);
  return number;
}

}  // namespace

TextHeap::TextHeap(const OpenFile& opened, const File& file) : file_(file) {
  const Session& session = opened.session;
  const Id creation = session.own(H5Fget_create_plist(opened.file));
  session.check(H5Pget_sizes(creation, &address_size_, &length_size_));
  session.check(H5Pget_userblock(creation, &base_));
  reference_type_ = session.own(H5Tcreate(H5T_OPAQUE, reference_size()));
  session.check(H5Tset_tag(reference_type_, kConversionName));
  const Id text = session.own(H5Tcopy(H5T_C_S1));
  session.check(H5Tset_size(text, H5T_VARIABLE));
  session.check(H5Tregister(H5T_PERS_SOFT, kConversionName, text, reference_type_, keep_reference));
}

TextHeap::~TextHeap() {
  H5Tunregister(H5T_PERS_SOFT, kConversionName, H5I_INVALID_HID, H5I_INVALID_HID, keep_reference);
}

// A reference is the string's length, its collection's address and its number there.
std::string_view TextHeap::resolve(std::string_view reference) {
  if (std::max(address_size_, length_size_) > sizeof(std::uint64_t)) corrupt();
  const std::uint64_t length = number_at(reference, 0, 4);
  const std::uint64_t address = number_at(reference, 4, address_size_);
  if (address == 0 && length == 0) return {};
  const Collection& collection = collection_at(address);
  const auto object = collection.objects.find(number_at(reference, 4 + address_size_, 4));
  if (object == collection.objects.end() || object->second.size() != length) corrupt();
  return object->second;
}

const TextHeap::Collection& TextHeap::collection_at(std::uint64_t address) {
  const auto [place, added] = collections_.try_emplace(address);
  Collection& collection = place->second;
  if (!added) return collection;
  const auto offset = static_cast<std::int64_t>(base_ + address);
  const std::string header = file_.read_string(offset, kHeaderSize);
  const std::uint64_t size = number_at(header, kLengthAt, length_size_);
  if (!header.starts_with("GCOL\1") || size > file_.size() - collected_) corrupt();
  collected_ += size;
  collection.bytes = file_.read_string(offset, static_cast<std::int64_t>(size));

  const std::string_view bytes = collection.bytes;
  for (std::size_t at = kHeaderSize; at + kHeaderSize <= size;) {
    const std::uint64_t number = number_at(bytes, at, 2);
    const std::uint64_t length = number_at(bytes, at + kLengthAt, length_size_);
    if (number == 0) {
      // The free space, which takes all that is left.
      if (length != size - at) corrupt();
      break;
    }
    at += kHeaderSize;
    if (length > size - at) corrupt();
    collection.objects[number] = bytes.substr(at, length);
    at += (length + 7) / 8 * 8;
  }
  return collection;
}

void TextHeap::corrupt() const {
  fail<FormatError>("{}: truncated or corrupt HDF5 file: its heap of strings is damaged",
                    printable(file_.path()));
}

}  // namespace shardwright::hdf5
