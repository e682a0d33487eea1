#pragma once

#include "shard/tree.h"

namespace shardwright::megatron {

/// By how much Megatron's GPTModel scales its rotary embeddings, unless it is told otherwise.
inline constexpr double kDefaultRopeFactor = 8;

struct MadeConfig {
  /// The JSON, or empty if none can be made.
  std::string text;
  /// In that case, why not, as the end of a sentence.
  std::string obstacle;
  /// Whether no `config.json` at all would make Transformers compute the same.
  bool is_beyond_transformers = false;
};

/// An argument that makes the model differ from the one that the settings describe.
struct Departure {
  std::string argument;
  /// As the end of a sentence.
  std::string why;
  /// Whether a `config.json` of the user's own may state it, or settle what the arguments leave
  /// open.
  bool may_be_settled = false;
};

struct RunDescription {
  /// As in `config.json`.
  Dict settings;
  std::vector<Departure> departures;
};

/// What `arguments` say of the model, with `stand_in` in place of each that is missing.
RunDescription describe_run(const Dict& arguments, const std::vector<NamedEntry>& weights,
                            std::int64_t stand_in);

/// How the run treated its tokens, where that is no part of the model and Transformers differs.
std::vector<std::string> warnings_about_run(const Dict& arguments);

/// Transformers' `config.json` for the model that Megatron's `arguments` describe, if that is a
/// Llama, Qwen3, Qwen3-MoE or DeepSeek-V3, and if `weights` are exactly what such a model has.
MadeConfig make_model_config(const Dict& arguments, const std::vector<NamedEntry>& weights);

}  // namespace shardwright::megatron
