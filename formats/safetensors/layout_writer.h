#pragma once

#include "formats/writer.h"
#include "shard/tree.h"

// What a single safetensors file and a model folder share.
namespace shardwright::safetensors {

/// Throws FormatError if two have one name.
std::vector<NamedEntry> distinctly_named_tensors(const WriteRequest& request);
/// The catalog's, with "format" and the state tree.
std::map<std::string, std::string> metadata_of(const WriteRequest& request);
/// One file, without its path. Messages call it `path`.
FileLayout lay_out(std::span<const NamedEntry> tensors, std::map<std::string, std::string> metadata,
                   const std::string& path);

}  // namespace shardwright::safetensors
