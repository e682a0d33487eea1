#include "formats/megatron/model_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "formats/megatron/config_settings.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright::megatron {
namespace {

constexpr std::int64_t kLargestSize = 1 << 24;
constexpr double kLatentEpsilon = 1e-6;

// All text in it is our own, and needs no escapes.
std::string json_of(const Value& value, const std::string& indent = "") {
  std::vector<std::string> items;
  for_each_child(value, [&](const Value& key, const Value& child) {
    items.push_back(value.is<Dict>() ? fmt::format("\n{}  \"{}\": {}", indent, key_name(key),
                                                   json_of(child, indent + "  "))
                                     : json_of(child));
  });
  if (value.is<Dict>()) return fmt::format("{{{}\n{}}}", fmt::join(items, ","), indent);
  if (value.is<List>()) return fmt::format("[{}]", fmt::join(items, ", "));
  if (value.is<bool>()) return value.as<bool>() ? "true" : "false";
  return value.is<None>() ? "null" : repr(value);
}

// Megatron's arguments. It notes each one that is needed but missing, and gives a stand-in for it.
class Arguments {
 public:
  Arguments(const Dict& all, std::int64_t stand_in) : all_(all), stand_in_(stand_in) {}

  const Value& operator[](const char* name) const {
    static const Value none;
    const Value* value = all_.find(name);
    return value != nullptr ? *value : none;
  }
  bool has(const char* name) const { return !(*this)[name].is<None>(); }
  // Whether it is there, and neither None, false nor zero.
  bool is_on(const char* name) const {
    return std::ranges::count(List{Value(), false, 0, 0.0}, (*this)[name]) == 0;
  }

  void need(const char* name) {
    if (!all_.contains(name)) lack(name);
  }
  bool flag(const char* name) {
    need(name);
    return all_.contains(name) ? is_on(name) : stand_in_ > 1;
  }
  std::int64_t size(const char* name) {
    const auto* number = (*this)[name].get_if<std::int64_t>();
    return number != nullptr && *number > 0 && *number <= kLargestSize ? *number : lack(name);
  }
  double real(const char* name) {
    const Value& value = (*this)[name];
    if (value.is<double>() && std::isfinite(value.as<double>())) return value.as<double>();
    return static_cast<double>(value.is<std::int64_t>() ? value.as<std::int64_t>() : lack(name));
  }
  double real_or(const char* name, double usual) { return has(name) ? real(name) : usual; }

  std::vector<std::string> missing;

 private:
  std::int64_t lack(const char* name) {
    if (std::ranges::count(missing, name) == 0) missing.emplace_back(name);
    return stand_in_;
  }

  const Dict& all_;
  std::int64_t stand_in_;
};

// Works out the settings, and the shape of each weight that Transformers will then look for.
class ConfigMaker {
 public:
  ConfigMaker(const Dict& arguments, const std::vector<NamedEntry>& weights, std::int64_t stand_in)
      : args_(arguments, stand_in) {
    for (const NamedEntry& weight : weights) weights_[weight.name] = weight.entry.get();
  }

  MadeConfig make() && {
    const auto embedding = weights_.find("model.embed_tokens.weight");
    if (embedding == weights_.end() || embedding->second->shape.size() != 2)
      return {"",
              "the weights lack Transformers' names, which a policy such as megatron-qwen3 gives"};
    vocabulary_ = embedding->second->shape[0];
    describe();
    config_["torch_dtype"] = std::string(to_string(embedding->second->dtype));
    if (!args_.missing.empty())
      return {"", fmt::format("they lack {}", fmt::join(args_.missing, ", "))};
    if (!departures_.empty()) {
      const auto hard = std::ranges::find(departures_, false, &Departure::may_be_settled);
      if (hard != departures_.end()) return {"", hard->why, true};
      return {"", departures_[0].why};
    }
    expect_weights();
    if (obstacle_.empty() && !weights_.empty())
      obstacle_ = "the model that they describe has no " + quote(weights_.begin()->first);
    return {obstacle_.empty() ? json_of(config_) + "\n" : "", obstacle_};
  }

  RunDescription description() && {
    describe();
    return {std::move(config_), std::move(departures_)};
  }

 private:
  void depart(const char* argument, std::string_view why, bool may_be_settled) {
    departures_.push_back({argument,
                           fmt::format("{} is {:.80}, {}", argument, repr(args_[argument]), why),
                           may_be_settled});
  }
  void require(bool holds, const char* argument, bool may_be_settled = false) {
    if (holds) return;
    depart(argument,
           fmt::format("which Transformers' {} has no setting for",
                       key_name(config_.at("model_type"))),
           may_be_settled);
  }
  void require_usual(const char* argument, const Value& usual) {
    require(!args_.has(argument) || args_[argument] == usual, argument);
  }
  std::int64_t copy_size(const char* key, const char* argument) {
    return (config_[key] = args_.size(argument)).as<std::int64_t>();
  }
  std::int64_t size(const char* key) const { return config_.at(key).as<std::int64_t>(); }

  const char* epsilon_name() const {
    return args_.has("norm_epsilon") ? "norm_epsilon" : "layernorm_epsilon";
  }

  void describe() {
    is_latent_ = args_.is_on("multi_latent_attention");
    has_experts_ = args_.is_on("num_experts");
    is_llama_ = !is_latent_ && !has_experts_ && !args_.is_on("qk_layernorm");
    const auto [type, name] = is_latent_     ? std::pair("deepseek_v3", "DeepseekV3")
                              : has_experts_ ? std::pair("qwen3_moe", "Qwen3Moe")
                              : is_llama_    ? std::pair("llama", "Llama")
                                             : std::pair("qwen3", "Qwen3");
    config_ = {{"architectures", List{fmt::format("{}ForCausalLM", name)}},
               {"model_type", type},
               {"vocab_size", vocabulary_},
               {"hidden_act", "silu"},
               {"attention_bias", false},
               // Left out, they would be those of the family's first model.
               {"bos_token_id", Value()},
               {"eos_token_id", Value()}};
    copy_size("hidden_size", "hidden_size");
    copy_size("intermediate_size", "ffn_hidden_size");
    copy_size("num_attention_heads", "num_attention_heads");
    copy_size("max_position_embeddings", "max_position_embeddings");
    layers_ = copy_size("num_hidden_layers", "num_layers");
    config_["rms_norm_eps"] = args_.real(epsilon_name());
    config_["rope_theta"] = args_.real("rotary_base");
    config_["tie_word_embeddings"] = !args_.flag("untie_embeddings_and_output_weights");
    refuse_other_arithmetic();
    is_latent_ ? describe_latent_attention() : describe_attention();
    if (is_latent_ || has_experts_) describe_experts();
  }

  // Each of these changes what the model computes, and no weight would show it.
  void refuse_other_arithmetic() {
    require(args_.flag("swiglu"), "swiglu");
    args_.need("normalization");
    require_usual("normalization", "RMSNorm");
    require_usual("softmax_type", "vanilla");
    require(args_.real_or("rotary_percent", 1) == 1, "rotary_percent");
    for (const char* argument :
         {"rotary_interleaved", "softmax_scale", "qk_l2_norm", "layernorm_zero_centered_gamma",
          "apply_layernorm_1p", "apply_residual_connection_post_layernorm", "use_mup",
          "activation_func_clamp_value", "glu_linear_offset", "moe_apply_probs_on_input",
          "experimental_attention_variant", "final_logit_softcapping",
          "moe_router_force_load_balancing", "moe_router_force_biased"})
      require(!args_.is_on(argument), argument);
    for (const char* argument : {"window_size", "no_rope_freq", "spec"})
      require(!args_.is_on(argument), argument, /*may_be_settled=*/true);
  }

  void describe_attention() {
    args_.need("position_embedding_type");
    if (args_.has("position_embedding_type")) {
      const Value& kind = args_["position_embedding_type"];
      require(kind == Value("rope"), "position_embedding_type",
              /*may_be_settled=*/kind == Value("yarn"));
    }
    copy_size("num_key_value_heads",
              args_.flag("group_query_attention") ? "num_query_groups" : "num_attention_heads");
    config_["head_dim"] = args_.has("kv_channels")
                              ? args_.size("kv_channels")
                              : size("hidden_size") / size("num_attention_heads");
    const char* const interpolation = "rotary_seq_len_interpolation_factor";
    if (args_.is_on(interpolation)) {
      require(!args_.is_on("use_rope_scaling"), interpolation);
      config_["rope_scaling"] =
          Dict{{"rope_type", "linear"}, {"factor", args_.real(interpolation)}};
    }
    if (!args_.is_on("use_rope_scaling")) return;
    // Before there was an argument for it, the factor was always the default.
    const double factor = args_.real_or("rope_scaling_factor", kDefaultRopeFactor);
    if (factor != kDefaultRopeFactor) {
      depart("rope_scaling_factor",
             "but Megatron-LM's pretrain_gpt.py ignores it and scales by 8, while other training "
             "scripts pass it on",
             true);
    }
    // Megatron has the other three built in.
    config_["rope_scaling"] = Dict{{"rope_type", "llama3"},
                                   {"factor", factor},
                                   {"low_freq_factor", 1.0},
                                   {"high_freq_factor", 4.0},
                                   {"original_max_position_embeddings", 8192}};
  }

  void describe_latent_attention() {
    copy_size("num_key_value_heads", "num_attention_heads");
    args_.need("q_lora_rank");
    config_["q_lora_rank"] = args_.has("q_lora_rank") ? Value(args_.size("q_lora_rank")) : Value();
    copy_size("kv_lora_rank", "kv_lora_rank");
    copy_size("qk_nope_head_dim", "qk_head_dim");
    copy_size("qk_rope_head_dim", "qk_pos_emb_head_dim");
    copy_size("v_head_dim", "v_head_dim");
    require(!args_.is_on("rotary_seq_len_interpolation_factor"),
            "rotary_seq_len_interpolation_factor");
    if (args_.has(epsilon_name()) && args_.real(epsilon_name()) != kLatentEpsilon)
      depart(epsilon_name(), "but Transformers' norms of the latents always take 1e-06", false);
    predicting_ = args_.is_on("mtp_num_layers") ? args_.size("mtp_num_layers") : 0;
    config_["num_nextn_predict_layers"] = predicting_;

    args_.need("rope_type");
    const double factor = args_.real("rotary_scaling_factor");
    const double scale = args_.real("mscale");
    const double scale_of_all = args_.real("mscale_all_dim");
    // Megatron scales the scores by this even without YaRN.
    if (args_["rope_type"] == Value("rope"))
      return require(factor <= 1 || scale_of_all == 0, "mscale_all_dim");
    require_usual("rope_type", "yarn");
    require(factor >= 1, "rotary_scaling_factor");
    // Most versions have no arguments for the last three, and use these values.
    Dict yarn{
        {"type", "yarn"},
        {"factor", factor},
        {"mscale", scale},
        {"mscale_all_dim", scale_of_all},
        {"beta_fast", args_.real_or("beta_fast", 32)},
        {"beta_slow", args_.real_or("beta_slow", 1)},
        {"original_max_position_embeddings", args_.has("original_max_position_embeddings")
                                                 ? args_.size("original_max_position_embeddings")
                                                 : 4096}};
    // Transformers takes a zero in either to mean that neither is given.
    if (scale == 0 || scale_of_all == 0)
      yarn["attention_factor"] = yarn_growth(factor, scale) / yarn_growth(factor, scale_of_all);
    config_["rope_scaling"] = std::move(yarn);
  }

  bool is_sparse(std::int64_t layer) const {
    if (!has_experts_) return false;
    layer = std::min(layer, layers_ - 1);  // A layer that predicts more tokens is like the last.
    const Value& pattern = args_["moe_layer_freq"];
    if (const auto* list = pattern.get_if<List>())
      return layer < std::ssize(*list) && (*list)[layer] == Value(1);
    return !pattern.is<std::int64_t>() ||
           layer % std::max<std::int64_t>(pattern.as<std::int64_t>(), 1) == 0;
  }

  void describe_experts() {
    experts_ = copy_size(is_latent_ ? "n_routed_experts" : "num_experts", "num_experts");
    const std::int64_t chosen = copy_size("num_experts_per_tok", "moe_router_topk");
    const std::int64_t inner =
        copy_size("moe_intermediate_size",
                  args_.has("moe_ffn_hidden_size") ? "moe_ffn_hidden_size" : "ffn_hidden_size");
    List dense;
    for (std::int64_t layer = 0; layer < std::min(layers_, std::ssize(weights_)); ++layer) {
      if (!is_sparse(layer)) dense.emplace_back(layer);
    }
    const double scale = args_.is_on("moe_router_topk_scaling_factor")
                             ? args_.real("moe_router_topk_scaling_factor")
                             : 1.0;
    const bool is_grouped = args_.is_on("moe_router_group_topk");
    // Outside training, this router takes the best of a softmax of all scores, or the sigmoid of a
    // single best one. It heeds none of the other arguments.
    if (args_["moe_router_load_balancing_type"] == Value("sinkhorn")) {
      require(!is_latent_ && chosen > 1, "moe_router_load_balancing_type");
      config_["norm_topk_prob"] = false;
      config_["mlp_only_layers"] = std::move(dense);
      return;
    }
    if (!is_latent_) {
      require_usual("moe_router_score_function", "softmax");
      require(scale == 1, "moe_router_topk_scaling_factor");
      require(!is_grouped, "moe_router_group_topk");
      require(!args_.is_on("moe_router_topk_limited_devices"), "moe_router_topk_limited_devices");
      // A softmax of the chosen scores is a softmax of all that is normalised again.
      config_["norm_topk_prob"] = !args_.flag("moe_router_pre_softmax");
      config_["mlp_only_layers"] = std::move(dense);
      return;
    }
    args_.need("moe_router_score_function");
    require_usual("moe_router_score_function", "sigmoid");
    require(dense.empty() || dense.back() == Value(dense.size() - 1), "moe_layer_freq");
    const std::int64_t groups = is_grouped ? args_.size("moe_router_num_groups") : 1;
    const std::int64_t kept = is_grouped ? args_.size("moe_router_group_topk") : 1;
    // Transformers ranks a group by its best two experts, and Megatron by its share of the chosen.
    require(kept == groups || chosen / kept == 2, "moe_router_group_topk");
    config_["first_k_dense_replace"] = dense.size();
    config_["n_shared_experts"] = args_.size("moe_shared_expert_intermediate_size") / inner;
    config_["n_group"] = groups;
    config_["topk_group"] = kept;
    config_["norm_topk_prob"] = chosen > 1;
    config_["routed_scaling_factor"] = scale;
    config_["scoring_func"] = "sigmoid";
    config_["topk_method"] = "noaux_tc";
  }

  // Takes a weight off the list.
  void expect(const std::string& name, const Shape& shape) {
    const auto found = weights_.extract(name);
    if (!obstacle_.empty() || (!found.empty() && found.mapped()->shape == shape)) return;
    obstacle_ = fmt::format(
        "the model that they describe has {} of the shape {}, and the weights {}", quote(name),
        to_string(shape), found.empty() ? "lack it" : "have " + to_string(found.mapped()->shape));
  }

  void expect_mlp(const std::string& prefix, std::int64_t inner) {
    expect(prefix + "gate_proj.weight", {inner, size("hidden_size")});
    expect(prefix + "up_proj.weight", {inner, size("hidden_size")});
    expect(prefix + "down_proj.weight", {size("hidden_size"), inner});
  }

  void expect_attention(const std::string& prefix) {
    const std::int64_t hidden = size("hidden_size");
    const std::int64_t head = size("head_dim");
    expect(prefix + "q_proj.weight", {size("num_attention_heads") * head, hidden});
    expect(prefix + "k_proj.weight", {size("num_key_value_heads") * head, hidden});
    expect(prefix + "v_proj.weight", {size("num_key_value_heads") * head, hidden});
    expect(prefix + "o_proj.weight", {hidden, size("num_attention_heads") * head});
    if (is_llama_) return;
    expect(prefix + "q_norm.weight", {head});
    expect(prefix + "k_norm.weight", {head});
  }

  void expect_latent_attention(const std::string& prefix) {
    const std::int64_t hidden = size("hidden_size");
    const std::int64_t heads = size("num_attention_heads");
    const std::int64_t queries = heads * (size("qk_nope_head_dim") + size("qk_rope_head_dim"));
    if (config_.at("q_lora_rank").is<None>()) {
      expect(prefix + "q_proj.weight", {queries, hidden});
    } else {
      expect(prefix + "q_a_proj.weight", {size("q_lora_rank"), hidden});
      expect(prefix + "q_a_layernorm.weight", {size("q_lora_rank")});
      expect(prefix + "q_b_proj.weight", {queries, size("q_lora_rank")});
    }
    const std::int64_t rank = size("kv_lora_rank");
    expect(prefix + "kv_a_proj_with_mqa.weight", {rank + size("qk_rope_head_dim"), hidden});
    expect(prefix + "kv_a_layernorm.weight", {rank});
    expect(prefix + "kv_b_proj.weight",
           {heads * (size("qk_nope_head_dim") + size("v_head_dim")), rank});
    expect(prefix + "o_proj.weight", {hidden, heads * size("v_head_dim")});
  }

  void expect_experts(const std::string& prefix) {
    const std::int64_t inner = size("moe_intermediate_size");
    expect(prefix + "gate.weight", {experts_, size("hidden_size")});
    for (std::int64_t expert = 0; expert < experts_ && obstacle_.empty(); ++expert)
      expect_mlp(fmt::format("{}experts.{}.", prefix, expert), inner);
    if (!is_latent_) return;
    expect(prefix + "gate.e_score_correction_bias", {experts_});
    expect_mlp(prefix + "shared_experts.", size("n_shared_experts") * inner);
  }

  // from_pretrained() only warns of a weight that is missing or left over.
  void expect_weights() {
    const std::int64_t hidden = size("hidden_size");
    const bool is_tied = config_.at("tie_word_embeddings").as<bool>();
    expect("model.embed_tokens.weight", {vocabulary_, hidden});
    expect("model.norm.weight", {hidden});
    if (!is_tied || weights_.contains("lm_head.weight"))
      expect("lm_head.weight", {vocabulary_, hidden});
    for (std::int64_t layer = 0; layer < layers_ + predicting_ && obstacle_.empty(); ++layer) {
      const std::string prefix = fmt::format("model.layers.{}.", layer);
      expect(prefix + "input_layernorm.weight", {hidden});
      expect(prefix + "post_attention_layernorm.weight", {hidden});
      is_latent_ ? expect_latent_attention(prefix + "self_attn.")
                 : expect_attention(prefix + "self_attn.");
      is_sparse(layer) ? expect_experts(prefix + "mlp.")
                       : expect_mlp(prefix + "mlp.", size("intermediate_size"));
      if (layer < layers_) continue;
      for (const char* norm : {"enorm", "hnorm", "shared_head.norm"})
        expect(prefix + norm + ".weight", {hidden});
      expect(prefix + "eh_proj.weight", {hidden, 2 * hidden});
      expect(prefix + "embed_tokens.weight", {vocabulary_, hidden});
      if (!is_tied) expect(prefix + "shared_head.head.weight", {vocabulary_, hidden});
    }
  }

  Arguments args_;
  // Those that have not been expected yet.
  std::map<std::string, const Entry*> weights_;
  Dict config_;
  std::vector<Departure> departures_;
  // How the weights differ from those expected.
  std::string obstacle_;
  bool is_latent_ = false;
  bool has_experts_ = false;
  bool is_llama_ = false;
  std::int64_t vocabulary_ = 0;
  std::int64_t layers_ = 0;
  std::int64_t predicting_ = 0;
  std::int64_t experts_ = 0;
};

}  // namespace

MadeConfig make_model_config(const Dict& arguments, const std::vector<NamedEntry>& weights) {
  return ConfigMaker(arguments, weights, 1).make();
}

RunDescription describe_run(const Dict& arguments, const std::vector<NamedEntry>& weights,
                            std::int64_t stand_in) {
  return ConfigMaker(arguments, weights, stand_in).description();
}

std::vector<std::string> warnings_about_run(const Dict& arguments) {
  const Arguments args(arguments, 1);
  if (!args.is_on("num_experts") || !args.is_on("moe_expert_capacity_factor")) return {};
  return {fmt::format(
      "moe_expert_capacity_factor is {:.80}, so Megatron drops the tokens of a batch that an "
      "expert has no room for. Transformers drops none, as Megatron does without that argument",
      repr(args["moe_expert_capacity_factor"]))};
}

}  // namespace shardwright::megatron
