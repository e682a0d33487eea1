#pragma once

#include <optional>

#include "formats/common/writer.h"

namespace shardwright {

/// Reads the checkpoint whose index is this HDF5 file, opening no other. Gives nothing for an HDF5
/// file that is no part of a native checkpoint, and throws for a data file.
std::optional<Catalog> open_native_index(const File& file);
/// The bytes of its tables, likewise.
std::optional<std::string> read_native_tables(const File& file);
/// The checkpoint from the tables that the index at `path` holds.
Catalog open_native_tables(std::string_view bytes, const std::string& path);

std::unique_ptr<Writer> make_native_writer(const WriteRequest& request);

}  // namespace shardwright
