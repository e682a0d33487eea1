#pragma once

#include "formats/common/writer.h"
#include "shard/tree.h"

// What a single safetensors file and a model folder share.
namespace shardwright::safetensors {

/// Throws FormatError if two have one name.
std::vector<NamedEntry> distinctly_named_tensors(const WriteRequest& request);
/// One file, without its path. The first of a checkpoint's files has the catalog's metadata and the
/// state tree.
FileLayout lay_out(std::span<const NamedEntry> tensors, const WriteRequest& request, bool is_first);

}  // namespace shardwright::safetensors
