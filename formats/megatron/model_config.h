#pragma once

#include "shard/tree.h"

namespace shardwright::megatron {

struct MadeConfig {
  /// The JSON, or empty if none can be made.
  std::string text;
  /// In that case, why not, as the end of a sentence.
  std::string obstacle;
};

/// Transformers' `config.json` for the model that Megatron's `arguments` describe, if that is a
/// Llama, Qwen3, Qwen3-MoE or DeepSeek-V3, and if `weights` are exactly what such a model has.
MadeConfig make_model_config(const Dict& arguments, const std::vector<NamedEntry>& weights);

}  // namespace shardwright::megatron
