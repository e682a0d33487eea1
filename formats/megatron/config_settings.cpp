#include "formats/megatron/config_settings.h"

#include <algorithm>
#include <cmath>

#include "formats/common/json/json.h"
#include "formats/common/malformed.h"

namespace shardwright::megatron {
namespace {

std::optional<double> real_in(const ModelSettings& settings, const std::string& name) {
  const auto found = settings.find(name);
  if (found == settings.end()) return std::nullopt;
  if (const auto* whole = found->second.get_if<std::int64_t>()) return static_cast<double>(*whole);
  if (const auto* real = found->second.get_if<double>()) return *real;
  return std::nullopt;
}

bool is_of_type(const ModelSettings& settings, std::initializer_list<const char*> types) {
  return std::ranges::any_of(types,
                             [&](auto type) { return is_set_to(settings, "model_type", type); });
}

// The first value that a name is given stays.
void take_setting(const Dict& from, const char* key, const std::string& name,
                  ModelSettings& settings) {
  if (const Value* value = from.find(key); value != nullptr && !value->is<None>())
    settings.emplace(name, *value);
}

void take_rope(const Dict& config, ModelSettings& settings) {
  for (const char* holder : {"rope_scaling", "rope_parameters"}) {
    const Value* rope = config.find(holder);
    if (rope == nullptr || !rope->is<Dict>()) continue;
    for (const char* key : {"rope_theta", "rope_type"})
      take_setting(rope->as<Dict>(), key, key, settings);
    take_setting(rope->as<Dict>(), "type", "rope_type", settings);
    for (const char* key :
         {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings",
          "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"})
      take_setting(rope->as<Dict>(), key, std::string("rope_scaling.") + key, settings);
  }
  take_setting(config, "rope_theta", "rope_theta", settings);
  settings.emplace("rope_type", "default");
  if (is_set_to(settings, "rope_type", "default"))
    std::erase_if(settings,
                  [](const auto& item) { return item.first.starts_with("rope_scaling."); });
  if (!is_set_to(settings, "rope_type", "yarn")) return;
  const double factor = std::max(real_in(settings, "rope_scaling.factor").value_or(1), 1.0);
  const double scale = real_in(settings, "rope_scaling.mscale").value_or(0);
  const double scale_of_all = real_in(settings, "rope_scaling.mscale_all_dim").value_or(0);
  // `mscale` acts only through this.
  settings.erase("rope_scaling.mscale");
  settings.insert({{"rope_scaling.attention_factor",
                    scale != 0 && scale_of_all != 0
                        ? yarn_growth(factor, scale) / yarn_growth(factor, scale_of_all)
                        : yarn_growth(factor, 1)},
                   {"rope_scaling.mscale_all_dim", 0},
                   {"rope_scaling.beta_fast", 32},
                   {"rope_scaling.beta_slow", 1}});
}

void fill_in_defaults(ModelSettings& settings) {
  if (is_of_type(settings, {"gpt2"}))
    settings.insert({{"tie_word_embeddings", true}, {"rms_norm_eps", 1e-5}});
  if (is_of_type(settings, {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"})) {
    settings.insert({{"tie_word_embeddings", false},
                     {"rms_norm_eps", 1e-6},
                     {"rope_theta", 1e4},
                     {"hidden_act", "silu"},
                     {"attention_bias", false},
                     {"mlp_bias", false}});
  }
  if (is_of_type(settings, {"qwen2"})) settings["attention_bias"] = true;
  if (is_of_type(settings, {"qwen3"})) settings.emplace("head_dim", 128);
  if (is_of_type(settings, {"qwen3_moe"})) settings.emplace("norm_topk_prob", false);
  if (is_of_type(settings, {"deepseek_v3"}))
    settings.insert({{"norm_topk_prob", true},
                     {"routed_scaling_factor", 2.5},
                     {"n_group", 8},
                     {"topk_group", 4}});
  const auto heads = size_in(settings, "num_attention_heads");
  const auto hidden = size_in(settings, "hidden_size");
  if (heads && is_of_type(settings, {"llama"})) settings.emplace("num_key_value_heads", *heads);
  if (heads && hidden && is_like_llama(settings)) settings.emplace("head_dim", *hidden / *heads);
  // Latent attention has sizes of its own.
  if (settings.contains("kv_lora_rank")) {
    settings.erase("head_dim");
    settings.erase("num_key_value_heads");
  }
}

}  // namespace

ModelSettings settings_of(const Dict& config) {
  ModelSettings settings;
  for (const char* key : {"model_type",
                          "vocab_size",
                          "hidden_size",
                          "intermediate_size",
                          "num_hidden_layers",
                          "num_attention_heads",
                          "num_key_value_heads",
                          "head_dim",
                          "max_position_embeddings",
                          "hidden_act",
                          "rms_norm_eps",
                          "tie_word_embeddings",
                          "attention_bias",
                          "mlp_bias",
                          "num_experts",
                          "num_experts_per_tok",
                          "moe_intermediate_size",
                          "norm_topk_prob",
                          "first_k_dense_replace",
                          "n_shared_experts",
                          "n_group",
                          "topk_group",
                          "routed_scaling_factor",
                          "q_lora_rank",
                          "kv_lora_rank",
                          "qk_nope_head_dim",
                          "qk_rope_head_dim",
                          "v_head_dim",
                          "num_nextn_predict_layers",
                          "mlp_only_layers",
                          "decoder_sparse_step",
                          "no_rope_layer_interval"})
    take_setting(config, key, key, settings);
  for (const auto& [key, name] : {std::pair("n_routed_experts", "num_experts"),
                                  {"num_local_experts", "num_experts"},
                                  {"n_embd", "hidden_size"},
                                  {"n_layer", "num_hidden_layers"},
                                  {"n_head", "num_attention_heads"},
                                  {"layer_norm_epsilon", "rms_norm_eps"}})
    take_setting(config, key, name, settings);
  const Value* slides = config.find("use_sliding_window");
  if (slides != nullptr ? *slides == Value(true)
                        : is_of_type(settings, {"mistral", "ministral", "cwm"}))
    take_setting(config, "sliding_window", "sliding_window", settings);
  if (is_set_to(settings, "hidden_act", "swish")) settings["hidden_act"] = "silu";
  take_rope(config, settings);
  fill_in_defaults(settings);
  return settings;
}

ModelSettings settings_in(std::string_view config) try {
  const Value parsed = parse_json(config);
  return parsed.is<Dict>() ? settings_of(parsed.as<Dict>()) : ModelSettings();
} catch (const Malformed&) {
  return {};
}

bool is_like_llama(const ModelSettings& settings) {
  return is_of_type(settings, {"llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3",
                               "seed_oss", "cwm", "qwen3_moe", "deepseek_v3", "kimi_k2"});
}

double yarn_growth(double factor, double mscale) { return 0.1 * mscale * std::log(factor) + 1; }

std::optional<std::int64_t> size_in(const ModelSettings& settings, const std::string& name) {
  // Low enough that the product of two sums of sizes cannot overflow.
  constexpr double kLargest = 1 << 28;
  const std::optional<double> size = real_in(settings, name);
  if (!size || !(*size >= 1 && *size <= kLargest)) return std::nullopt;
  return static_cast<std::int64_t>(*size);
}

bool is_set_to(const ModelSettings& settings, const std::string& name, const Value& value) {
  const auto found = settings.find(name);
  if (found == settings.end()) return false;
  const std::optional<double> real = real_in(settings, name);
  if (real && value.is<double>())
    return std::abs(*real - value.as<double>()) <= 1e-7 * std::abs(*real);
  if (real && value.is<std::int64_t>())
    return *real == static_cast<double>(value.as<std::int64_t>());
  return found->second == value;
}

}  // namespace shardwright::megatron
