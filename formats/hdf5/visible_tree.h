#pragma once

#include "shard/catalog.h"

namespace shardwright::hdf5 {

/// As much of a state as plain HDF5 can show, in the form in which the reader gives it: nested
/// dicts of tensors, with simple values as attributes. Throws FormatError, naming `path`, if a
/// tensor has no place.
Dict visible_tree(const Value& root, const std::string& path);

/// A checksum of the tensors' names and of the attributes, for an annex.
std::uint32_t outline_with_attributes(const Value& visible);

/// If a catalog that has just been read has an annex that still fits, gives it the annex's tree.
void restore_hidden_tree(Catalog& catalog, const std::string& path);

}  // namespace shardwright::hdf5
