#pragma once

#include <optional>

#include "formats/common/format.h"

// The native format: a directory with an HDF5 data file for each shard, and an index.h5 whose
// tables describe them all. tables.h has what is stored, and arrangement.h works out from that
// where each box lies. The reader and the writer are thin layers over those two.
namespace shardwright {

namespace native {
inline constexpr std::string_view kFormatName = "hdf5";
}  // namespace native

/// Whether this is an HDF5 file with the tables of a checkpoint. It may be too damaged to tell.
bool is_native_index(const File& file);
/// The bytes of an HDF5 file's tables. Gives nothing for a file that is no part of a native
/// checkpoint, and throws for a data file.
std::optional<std::string> read_native_tables(const File& file);
/// The checkpoint from the tables that the index at `path` holds. It opens no file.
Catalog open_native_tables(std::string_view bytes, const std::string& path);
/// The same, from what native::shorten_tables() has made of them.
Catalog open_shortened_tables(std::string_view bytes, const std::string& path);
/// From those too: what writes the same shards again. It lacks only its path.
WriteRequest request_for_native_copy(std::string_view shortened, const std::string& path);
/// From those too: the checksums of each data file, by its name.
std::map<std::string, std::vector<Checksum>> native_checksums(std::string_view shortened,
                                                              const std::string& path);
/// The files of the native checkpoint in a directory.
CheckpointFiles find_native_checkpoint(const Directory& directory);

std::unique_ptr<Writer> make_native_writer(const WriteRequest& request, const Formats& formats);

}  // namespace shardwright
