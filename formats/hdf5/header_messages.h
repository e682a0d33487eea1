#pragma once

#include <optional>
#include <vector>

#include "formats/hdf5/raw_fields.h"

// The messages of an object header without a checksum, as the HDF5 File Format Specification lays
// them out. They are only checked here; the library reads them. Faults are Malformed.
namespace shardwright::hdf5 {

struct RawType {
  std::uint64_t type_class = 0;
  std::uint64_t size = 0;
};

struct RawSpace {
  std::size_t rank = 0;
  std::uint64_t elements = 1;
};

/// Checks the messages of one object, each alone and then against each other.
class HeaderMessages {
 public:
  void add(std::uint64_t type, std::uint64_t flags, RawFields body);
  /// `end` is the end of the file's address space.
  void require_agreement(const RawFields& header, std::uint64_t end) const;

  /// The root of a group's or a chunked dataset's B-tree, if it has one of version 1.
  std::uint64_t b_tree = RawFields::kUndefined;
  /// A chunk's shape, and then the size of an element. Empty unless the dataset is chunked.
  std::vector<std::uint64_t> chunk;

 private:
  void add_layout(RawFields body);
  void add_fill_value(RawFields body);

  std::optional<RawType> type_;
  std::optional<RawSpace> space_;
  std::vector<std::uint64_t> fill_sizes_;
  // Of a compact or contiguous dataset.
  std::optional<std::uint64_t> data_size_;
  std::uint64_t data_address_ = 0;
};

}  // namespace shardwright::hdf5
