#pragma once

#include <string>

#include "formats/common/format.h"

// The directories of torch.distributed.checkpoint. `.metadata` is a pickle (metadata.h) that lists
// each flattened key's byte ranges in the *.distcp files, and each range is a whole torch.save zip.
// Opening reads the ranges of plain values. Those of tensors wait for the engine (chunk_frame.h).
namespace shardwright {

namespace dcp {
inline constexpr const char* kFormatName = "dcp";
inline constexpr const char* kMetadataName = ".metadata";
}  // namespace dcp

/// Whether torch.distributed.checkpoint wrote, or began to write, into this directory.
bool is_dcp_directory(Store& files, const std::string& directory);
/// Reads the metadata and the items that are no tensors.
Catalog open_dcp(const OpenContext& context, const std::string& directory);
/// The files that the metadata in a directory lists.
CheckpointFiles find_dcp_checkpoint(const Directory& directory);

std::unique_ptr<Writer> make_dcp_writer(const WriteRequest& request, const Formats& formats);

}  // namespace shardwright
