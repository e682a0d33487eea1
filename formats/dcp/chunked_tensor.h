#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/dcp/metadata.h"

namespace shardwright::dcp {

/// How a tensor is cut into chunks. A model has few shapes, so thousands of tensors share one of
/// these, and it is checked once.
struct Chunking {
  DType dtype = DType::uint8;
  Shape shape;
  /// Those that have elements. Their views have strides, but no source.
  std::vector<Chunk> chunks;
  /// Where they leave a hole or overlap.
  std::optional<std::string> fault;
};

using DataFiles = std::vector<std::shared_ptr<SourceFile>>;

/// `ranges` says where each of the chunks lies.
EntryPtr make_chunked_tensor(std::shared_ptr<const Chunking> chunking,
                             std::shared_ptr<const DataFiles> files,
                             std::span<const ItemRange> ranges);

/// The same chunks, each with its source.
std::vector<Chunk> located_chunks(const Chunking& chunking, const DataFiles& files,
                                  std::span<const ItemRange> ranges);

}  // namespace shardwright::dcp
