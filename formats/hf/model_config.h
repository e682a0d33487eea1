#pragma once

#include <string>
#include <string_view>

#include <shardwright/dtype.h>

namespace shardwright::hf {

/// The text that a `config.json` has under a key of its top level, or the first of a list of them.
/// Empty if there is none.
std::string config_text(std::string_view config, std::string_view key);

/// Whether this JSON ends inside an object or a list.
bool is_cut_short(std::string_view json);

/// The text of a `config.json` that says that the weights have this dtype, in its sub-models' parts
/// too, and is otherwise the same. It is unchanged if it is no JSON object, or if from_pretrained()
/// cannot build a model in this dtype.
std::string config_with_dtype(std::string_view config, DType dtype);

/// The text of a `config.json` with `value`, which is JSON, under `key`. That is changed both at
/// its top level and in its `text_config`, and is added to the top level if neither has it. An
/// empty `value` removes the key.
std::string config_with(std::string_view config, std::string_view key, std::string_view value);

}  // namespace shardwright::hf
