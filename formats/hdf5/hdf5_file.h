#pragma once

#include <optional>
#include <string>

#include "formats/common/format.h"
#include "shard/catalog.h"

// Plain HDF5 files ("h5"), and the use of the HDF5 library, on which the native format builds too.
// The library handles structure only. Reading, it finds where each dataset lies (plain_reader.cpp),
// through a driver that checks what it is about to parse (file_driver.h). Writing, it builds a file
// with holes for the engine to fill (skeleton.h).
namespace shardwright {

/// Starts the HDF5 library, which registers its exit handler.
void start_hdf5();
std::string hdf5_version();

/// Whether the file has HDF5's signature, at its start or after a user block.
bool is_hdf5_file(const File& file);
/// As Format::recognize, for any format that is an HDF5 file.
Recognized recognize_hdf5(const File& file, std::string_view head);
/// Reads any HDF5 file as nested dicts. The format is "h5".
Catalog open_plain_hdf5(const File& file);
std::unique_ptr<Writer> make_plain_hdf5_writer(const WriteRequest& request, const Formats& formats);

/// What an HDF5 file has at `group` and `group`/`dataset`.
struct Hdf5Location {
  struct Range {
    std::int64_t offset = 0;
    std::int64_t size = 0;
  };
  bool has_group = false;
  /// Of the dataset's bytes in the file. The dataset must be contiguous.
  std::optional<Range> range;

  /// Those bytes, if there is such a dataset.
  std::optional<std::string> read(const File& file) const;
};
Hdf5Location locate_in_hdf5(const File& file, const std::string& group, const std::string& dataset);

}  // namespace shardwright
