#include "formats/megatron/layer_weights.h"

#include <algorithm>

namespace shardwright::megatron {
namespace {

bool has_part(const LayerNames& layer, std::string_view start) {
  return std::ranges::any_of(layer.keys, [&](const auto& key) { return key.starts_with(start); });
}

bool is_routed(const LayerNames& layer) {
  return has_part(layer, "mlp.router.") || has_part(layer, "mlp.experts.");
}

// What no layer of its kind is without.
std::set<std::string> needs_of(const LayerNames& layer) {
  std::set<std::string> needs;
  const auto need = [&](const std::string& module, std::initializer_list<const char*> names) {
    for (const char* name : names) needs.insert(module + name);
  };
  const std::string attention = "self_attention.";
  need(attention, {"linear_proj.weight"});
  if (has_part(layer, attention + "linear_kv_")) {
    need("", {"input_layernorm.weight"});
    need(attention, {"linear_kv_down_proj.weight", "linear_kv_up_proj.weight"});
    if (!has_part(layer, attention + "linear_q_proj."))
      need(attention, {"linear_q_down_proj.weight", "linear_q_up_proj.weight"});
  } else {
    need(attention, {"linear_qkv.weight", "linear_qkv.layer_norm_weight"});
    if (has_part(layer, attention + "q_layernorm.") || has_part(layer, attention + "k_layernorm."))
      need(attention, {"q_layernorm.weight", "k_layernorm.weight"});
  }
  if (!is_routed(layer)) {
    need("mlp.", {"linear_fc1.weight", "linear_fc1.layer_norm_weight", "linear_fc2.weight"});
    return needs;
  }
  need("", {"pre_mlp_layernorm.weight", "mlp.router.weight"});
  need("mlp.experts.experts.", {"linear_fc1.weight", "linear_fc2.weight"});
  if (has_part(layer, "mlp.shared_experts."))
    need("mlp.shared_experts.", {"linear_fc1.weight", "linear_fc2.weight"});
  return needs;
}

}  // namespace

std::vector<std::string> missing_weights(const std::vector<LayerNames>& layers) {
  // Megatron's arguments hold for all layers, so a bias or a norm that one has, its like have too.
  std::set<std::string> of_dense;
  std::set<std::string> of_routed;
  for (const LayerNames& layer : layers) {
    const bool routes = is_routed(layer);
    for (const std::string& key : layer.keys) {
      const bool is_of_mlp = key.starts_with("mlp.") || key.starts_with("pre_mlp_layernorm.");
      if (!is_of_mlp || routes) of_routed.insert(key);
      if (!is_of_mlp || !routes) of_dense.insert(key);
    }
  }
  std::vector<std::string> missing;
  const auto note = [&](const LayerNames& layer, const std::set<std::string>& needs) {
    for (const std::string& key : needs) {
      if (!layer.keys.contains(key)) missing.push_back(layer.prefix + key);
    }
  };
  for (const LayerNames& layer : layers) note(layer, needs_of(layer));
  // A layer that lacks what shows its kind has other keys, which the rest must not be blamed for.
  if (!missing.empty()) return missing;
  for (const LayerNames& layer : layers) note(layer, is_routed(layer) ? of_routed : of_dense);
  return missing;
}

}  // namespace shardwright::megatron
