#pragma once

#include "formats/hdf5/values.h"
#include "shard/entry.h"

// Chunked datasets.
namespace shardwright::hdf5 {

/// Why the dataset's filters cannot be undone, or empty if they can.
std::string filter_defect(const Session& session, hid_t creation);
Shape chunk_shape(const Session& session, hid_t creation);

struct ChunkedDataset {
  hid_t dataset;
  hid_t creation;
  DType dtype;
  Shape shape;
  /// The file and the element operations of every chunk.
  StoredView stored;
  /// What chunks that were never written hold, if that is defined.
  std::optional<StoredView> fill;
};

/// Looks up every chunk. The dataset is not empty, and has no filter_defect(). Throws Malformed,
/// with a cause that can follow the dataset's name.
EntryPtr make_chunk_grid(const OpenFile& opened, const File& file, const ChunkedDataset& dataset,
                         Budget& budget);

}  // namespace shardwright::hdf5
