#pragma once

#include <set>
#include <string>
#include <vector>

namespace shardwright::megatron {

struct LayerNames {
  /// Such as "decoder.layers.3.".
  std::string prefix;
  /// Its weights' keys in `torch_dist` from there on, with the norms under Transformer Engine's.
  std::set<std::string> keys;
};

/// The names of the weights that these layers of a GPTModel need and lack.
std::vector<std::string> missing_weights(const std::vector<LayerNames>& layers);

}  // namespace shardwright::megatron
