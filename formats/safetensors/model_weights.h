#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/io/file_system.h"
#include "shard/tree.h"

// Whether the weights of an export fit the configuration that they are given.
namespace shardwright::safetensors {

/// The dtype that a configuration should name in place of `stated`, or nothing if that one fits.
/// Matrices decide, since 16-bit models keep norms in float32. Quantised weights decide nothing.
std::optional<DType> better_dtype(const std::vector<NamedEntry>& tensors, DType stated);

/// The tensors of the Transformers model in `folder`; none if it has no weights that can be read.
std::vector<NamedEntry> weights_in(FileSystem& files, const std::string& folder);

/// A prefix that hides all of `tensors` from from_pretrained(), going by the names of the weights
/// in `folder`, whose configuration is the text `config`. Empty unless those names prove it.
std::string hiding_prefix(FileSystem& files, const std::vector<NamedEntry>& tensors,
                          const std::string& folder, std::string_view config);

}  // namespace shardwright::safetensors
