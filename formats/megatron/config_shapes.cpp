#include "formats/megatron/config_shapes.h"

#include <algorithm>
#include <set>

#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/names.h"

namespace shardwright::megatron {
namespace {

// One side of the weights whose names end so is a setting, or the product of two.
struct Side {
  const char* ending;
  std::size_t dim;
  const char* setting;
  const char* times = nullptr;
};

constexpr Side kSides[] = {
    {".embed_tokens.weight", 0, "vocab_size"},
    {".embed_tokens.weight", 1, "hidden_size"},
    {".wte.weight", 0, "vocab_size"},
    {".wte.weight", 1, "hidden_size"},
    {"lm_head.weight", 0, "vocab_size"},
    {".self_attn.o_proj.weight", 1, "num_attention_heads", "head_dim"},
    {".self_attn.o_proj.weight", 1, "num_attention_heads", "v_head_dim"},
    {".self_attn.k_proj.weight", 0, "num_key_value_heads", "head_dim"},
    {".q_a_proj.weight", 0, "q_lora_rank"},
    {".kv_b_proj.weight", 1, "kv_lora_rank"},
    {".mlp.up_proj.weight", 0, "intermediate_size"},
    {".mlp.gate.weight", 0, "num_experts"},
    {".experts.0.up_proj.weight", 0, "moe_intermediate_size"},
    {".shared_experts.up_proj.weight", 0, "n_shared_experts", "moe_intermediate_size"},
};

std::string misfit_of_sides(const ModelSettings& settings, const std::vector<NamedEntry>& weights) {
  for (const Side& side : kSides) {
    const auto size = size_in(settings, side.setting);
    const auto times = side.times != nullptr ? size_in(settings, side.times) : 1;
    if (!size || !times) continue;
    for (const auto& [name, entry] : weights) {
      if (!name.ends_with(side.ending) || entry->shape.size() != 2 ||
          entry->shape[side.dim] == *size * *times)
        continue;
      return fmt::format(
          "its {} is {}{}, but {} has the shape {}{}", side.setting, *size,
          side.times != nullptr ? fmt::format(" and its {} {}", side.times, *times) : "",
          quote(name), to_string(entry->shape),
          side.setting == std::string_view("vocab_size")
              ? " (a Megatron policy cuts the vocabulary at its number vocab_size, which you can "
                "set)"
              : "");
    }
  }
  return {};
}

// The layers that predict more tokens are numbered after the others, and do not count.
std::int64_t count_layers(const std::vector<NamedEntry>& weights) {
  std::set<std::string_view> all;
  std::set<std::string_view> predicting;
  for (const NamedEntry& weight : weights) {
    if (!weight.name.starts_with("model.layers.") && !weight.name.starts_with("transformer.h."))
      continue;
    const std::string_view number = components_of(weight.name)[2];
    all.insert(number);
    if (weight.name.ends_with(".eh_proj.weight")) predicting.insert(number);
  }
  return std::ssize(all) - std::ssize(predicting);
}

// Whether the settings ask for weights whose names end so, where they say.
std::vector<std::pair<std::string, bool>> parts_wanted(const ModelSettings& settings) {
  std::vector<std::pair<std::string, bool>> parts;
  if (is_set_to(settings, "tie_word_embeddings", false)) parts.emplace_back("lm_head.weight", true);
  if (!is_like_llama(settings)) return parts;
  const auto is = [&](const char* type) { return is_set_to(settings, "model_type", type); };
  const bool is_latent = is("deepseek_v3") || is("kimi_k2");
  parts.emplace_back("q_norm.weight", is("qwen3") || is("qwen3_moe"));
  parts.emplace_back("kv_b_proj.weight", is_latent);
  if (!is_latent && !is("qwen3_moe")) parts.emplace_back("mlp.gate.weight", false);
  if (!is_latent && settings.contains("attention_bias")) {
    const bool has_biases = is_set_to(settings, "attention_bias", true);
    parts.emplace_back("k_proj.bias", has_biases);
    if (!is("seed_oss")) parts.emplace_back("o_proj.bias", has_biases && !is("qwen2"));
  }
  if (settings.contains("mlp_bias"))
    parts.emplace_back("up_proj.bias", is_set_to(settings, "mlp_bias", true));
  if (!is("qwen3_moe")) return parts;
  const auto listed = settings.find("mlp_only_layers");
  const List dense =
      listed != settings.end() && listed->second.is<List>() ? listed->second.as<List>() : List();
  const std::int64_t step = size_in(settings, "decoder_sparse_step").value_or(1);
  for (std::int64_t layer = 0; layer < size_in(settings, "num_hidden_layers").value_or(0);
       ++layer) {
    parts.emplace_back(fmt::format("layers.{}.mlp.gate.weight", layer),
                       (layer + 1) % step == 0 && std::ranges::count(dense, Value(layer)) == 0);
  }
  return parts;
}

}  // namespace

std::string misfit_of_weights(const ModelSettings& settings,
                              const std::vector<NamedEntry>& weights) {
  if (std::string misfit = misfit_of_sides(settings, weights); !misfit.empty()) return misfit;
  const std::int64_t layers = count_layers(weights);
  if (const auto stated = size_in(settings, "num_hidden_layers"); stated && *stated != layers)
    return fmt::format("it has {} layers, but the weights have {}", *stated, layers);
  for (const auto& [ending, is_wanted] : parts_wanted(settings)) {
    const std::string_view end = ending;
    const auto found = std::ranges::find_if(
        weights, [&](const NamedEntry& one) { return one.name.ends_with(end); });
    if (is_wanted && found == weights.end())
      return fmt::format("it needs {}, which the weights lack", quote(ending));
    if (!is_wanted && found != weights.end()) return "it has no place for " + quote(found->name);
  }
  return {};
}

}  // namespace shardwright::megatron
