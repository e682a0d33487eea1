#pragma once

#include <map>
#include <string_view>
#include <unordered_map>

#include "formats/hdf5/library.h"

namespace shardwright::hdf5 {

/// Reads variable-length strings from a file's global heap. HDF5 could, but that heap has no
/// checksum and HDF5 trusts its sizes, so one flipped bit there crashes or hangs it.
class TextHeap {
 public:
  TextHeap(const OpenFile& opened, const File& file);
  TextHeap(const TextHeap&) = delete;
  TextHeap& operator=(const TextHeap&) = delete;
  ~TextHeap();

  /// Reading variable-length strings as this type gives their stored references.
  hid_t reference_type() const { return reference_type_; }
  std::size_t reference_size() const { return 2 * sizeof(std::uint32_t) + address_size_; }
  /// The string, valid for as long as this object.
  std::string_view resolve(std::string_view reference);

 private:
  struct Collection {
    std::string bytes;
    std::unordered_map<std::uint64_t, std::string_view> objects;
  };

  const Collection& collection_at(std::uint64_t address);
  [[noreturn]] void corrupt() const;

  const File& file_;
  std::size_t address_size_ = 0;
  std::size_t length_size_ = 0;
  hsize_t base_ = 0;  // Addresses count from the end of the user block.
  Id reference_type_;
  std::map<std::uint64_t, Collection> collections_;
  std::uint64_t collected_ = 0;
};

}  // namespace shardwright::hdf5
