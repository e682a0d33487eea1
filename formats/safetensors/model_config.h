#pragma once

#include <string>
#include <string_view>

#include <shardwright/dtype.h>

namespace shardwright::safetensors {

/// The text of a `config.json` that says that the weights have this dtype, in its sub-models' parts
/// too, and is otherwise the same. It is unchanged if it is no JSON object, or if from_pretrained()
/// cannot build a model in this dtype.
std::string config_with_dtype(std::string_view config, DType dtype);

}  // namespace shardwright::safetensors
