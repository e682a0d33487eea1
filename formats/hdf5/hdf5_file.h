#pragma once

#include <optional>
#include <string>

#include "formats/store/store.h"
#include "shard/catalog.h"

namespace shardwright {

/// Starts the HDF5 library, which registers its exit handler.
void start_hdf5();

/// Whether the file has HDF5's signature, at its start or after a user block.
bool is_hdf5_file(const File& file);
/// Reads any HDF5 file as nested dicts. The format is "h5".
Catalog open_plain_hdf5(const File& file);

/// What an HDF5 file has at `group` and `group`/`dataset`.
struct Hdf5Lookup {
  bool has_group = false;
  std::optional<std::string> bytes;  ///< Those of the dataset, which must be contiguous.
};
Hdf5Lookup look_up_in_hdf5(const File& file, const std::string& group, const std::string& dataset);

/// The same, with the place of the dataset's bytes in the file instead of the bytes.
struct Hdf5Location {
  struct Range {
    std::int64_t offset = 0;
    std::int64_t size = 0;
  };
  bool has_group = false;
  std::optional<Range> range;
};
Hdf5Location locate_in_hdf5(const File& file, const std::string& group, const std::string& dataset);

}  // namespace shardwright
