#pragma once

#include <unordered_map>

#include <shardwright/value.h>

#include "formats/hdf5/skeleton.h"
#include "formats/native/tables.h"

namespace shardwright::native {

/// HDF5 is slow to make virtual datasets, and every rank reads the whole index.
inline constexpr std::size_t kMaxViewPieces = 4096;

/// Adds a virtual dataset for each tensor name, so that HDF5's own tools read whole tensors. Adds
/// none if that would take over kMaxViewPieces. `numbers` gives each entry's row in `arrangement`.
void add_view(hdf5::Skeleton& index, const Value& root,
              const std::unordered_map<const Entry*, std::size_t>& numbers,
              const Arrangement& arrangement, const std::vector<FileRow>& files, std::uint64_t id);

}  // namespace shardwright::native
