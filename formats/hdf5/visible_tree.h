#pragma once

#include "formats/store/store.h"
#include "shard/catalog.h"

namespace shardwright::hdf5 {

/// An annex too large for an attribute is this dataset, in a group that has the annex's name.
inline constexpr const char* kAnnexDataset = "bytes";

struct VisibleTree {
  Dict root;
  /// What reading it back takes of the reader's Budget, at most.
  std::int64_t cost = 0;
};

/// As much of a state as plain HDF5 can show, in the form in which the reader gives it: nested
/// dicts of tensors, with simple values as attributes while those are not too large to read back.
/// Throws FormatError, naming `path`, if a tensor has no place.
VisibleTree visible_tree(const Value& root, const std::string& path);

/// A checksum of the tensors' names and of the attributes, for an annex.
std::uint32_t outline_with_attributes(const Value& visible);

/// If a catalog that has just been read has an annex that still fits, gives it the annex's tree.
void restore_hidden_tree(Catalog& catalog, const File& file);

}  // namespace shardwright::hdf5
