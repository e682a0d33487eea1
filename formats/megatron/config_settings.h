#pragma once

#include <map>
#include <optional>
#include <string>

#include <shardwright/value.h>

namespace shardwright::megatron {

/// What a `config.json` says that decides the weights' shapes or what is computed with them. Each
/// has one spelling, whichever version of Transformers wrote the file. Defaults are filled in where
/// they are known.
using ModelSettings = std::map<std::string, Value>;

ModelSettings settings_of(const Dict& config);
/// The same for a file's text. What is no JSON object has none.
ModelSettings settings_in(std::string_view config);

/// Whether the model type computes what Megatron's Llama does, with or without experts and latents.
bool is_like_llama(const ModelSettings& settings);

/// By how much YaRN scales the attention when it stretches positions by `factor`.
double yarn_growth(double factor, double mscale);

std::optional<std::int64_t> size_in(const ModelSettings& settings, const std::string& name);
/// Numbers are equal up to the rounding of float32, so 500 is 500.0.
bool is_set_to(const ModelSettings& settings, const std::string& name, const Value& value);

}  // namespace shardwright::megatron
