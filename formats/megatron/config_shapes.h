#pragma once

#include "formats/megatron/config_settings.h"
#include "shard/tree.h"

namespace shardwright::megatron {

/// How weights with Transformers' names differ from those of the model that `settings` describe, as
/// the end of a sentence. Empty if they do not, as far as the settings go.
std::string misfit_of_weights(const ModelSettings& settings,
                              const std::vector<NamedEntry>& weights);

}  // namespace shardwright::megatron
