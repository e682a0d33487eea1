#pragma once

#include "formats/common/writer.h"

// What the source of an export says of its own model, in Megatron's arguments or in a config.json
// that it keeps inside. No file beside such a checkpoint was written with the weights, so every
// configuration is checked against this.
namespace shardwright::hf {

struct SourceConfig {
  /// The JSON, or empty if the source gives none.
  std::string text;
  /// For an export that has no other: what this one lacks, or why there is none. It may be empty.
  std::string warning;
};

SourceConfig config_of_source(const WriteRequest& request, const std::vector<NamedEntry>& tensors);

/// Whether the source's `own` should take the place of the `old` one in the destination.
bool supersedes(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                const std::string& own, const std::string& old);

/// Throws a UsageError if `config` describes another model. `origin` follows "the config.json".
void refuse_contradiction(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                          const std::string& config, std::string_view origin);
/// Throws a UsageError if nothing can show that the destination's config.json is this model's.
void refuse_doubtful_old_config(const WriteRequest& request,
                                const std::vector<NamedEntry>& tensors);

/// What the source's run did otherwise than Transformers will, whatever the configuration.
std::vector<std::string> warnings_about_source(const WriteRequest& request);

}  // namespace shardwright::hf
