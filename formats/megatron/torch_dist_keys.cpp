#include "formats/megatron/torch_dist_keys.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "formats/common/recognize/recognize.h"
#include "formats/megatron/config_settings.h"
#include "formats/megatron/expert_names.h"
#include "formats/megatron/layer_weights.h"
#include "shard/caller.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright::megatron {
namespace {

constexpr std::int64_t kNoExpert = -1;

// A layer's tensors, by their keys within it and then by expert. Those outside layers make one too.
using Layer = std::map<std::string, std::map<std::int64_t, EntryPtr>>;

// A norm that is a module of its own, or a part of the linear layer that follows it.
struct NormKeys {
  std::string_view own;
  std::string_view fused;
  bool is_fused_in_engine;
  bool is_fused_locally;
};

std::vector<NormKeys> norm_keys_of(const Layer& layer) {
  const bool is_latent = layer.contains("self_attention.linear_kv_up_proj.weight");
  const bool is_dense = !layer.contains("mlp.router.weight");
  std::vector<NormKeys> norms{
      {"input_layernorm.", "self_attention.linear_qkv.layer_norm_", !is_latent, !is_latent},
      {"pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_", is_dense, !is_latent}};
  if (is_latent) {
    norms.push_back({"self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_",
                     true, false});
    norms.push_back({"self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_",
                     true, false});
  }
  return norms;
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool have_same_form(const Entry& a, const Entry& b) {
  return a.dtype == b.dtype && a.shape == b.shape;
}

bool has_extra_state(std::string_view key) {
  const std::string_view module = last_component(parent_name(key));
  return last_component(key) == "weight" &&
         (module.starts_with("linear_") || module.ends_with("norm") || module == "eh_proj");
}

[[noreturn]] void refuse_model(const WriteRequest& request, std::string_view why) {
  fail<UsageError>("{}: cannot be written for Megatron: {}", printable(request.path), why);
}

class KeyMaker {
 public:
  explicit KeyMaker(const WriteRequest& request) : request_(request) {}

  TorchDistKeys make() && {
    refuse_snapshot();
    walk(request_.catalog.root,
         [&](const std::string& name, const Value& node) { return take(name, node); });
    if (!outside_.contains("embedding.word_embeddings.weight") || layers_.empty())
      refuse("the state is no whole model: it lacks the embedding or the layers");
    require_all_numbers(layers_, "the layers");
    require_all_numbers(predicting_, "the layers that predict more tokens");
    if (!lost_.empty()) {
      keys_.warnings.push_back(
          "Transformer Engine's extra state, such as its history of float8 scales, starts anew: " +
          list_briefly(lost_));
    }
    for (auto& item : layers_) settle(item.second);
    for (auto& item : predicting_) settle(item.second);
    require_all_weights();
    keys_.layers = std::ssize(layers_);
    keys_.has_output_layer = outside_.contains("output_layer.weight");
    add_keys("", {&outside_}, false);
    add_decoder();
    for (auto& [number, layer] : predicting_)
      add_keys(fmt::format("mtp.layers.{}.transformer_layer.", number), {&layer}, false);
    return std::move(keys_);
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const { refuse_model(request_, why); }

  void refuse_snapshot() const {
    const auto* root = request_.catalog.root.get_if<Dict>();
    const Value* model = root != nullptr ? root->find("model") : nullptr;
    if (model == nullptr || is_tensor(*model)) return;
    refuse(fmt::format(
        "the state is a training snapshot, but only a model's weights are written. Pick them {}",
        for_caller(
            {"with --select model", "by saving the model itself", "with a policy's select"})));
  }

  [[noreturn]] void refuse_name(const std::string& name) const {
    refuse(fmt::format(
        "{} is not a weight in the state dict of Megatron Core's GPTModel. From Transformers' "
        "names, run a policy such as megatron-qwen3 backwards{}. From Megatron's own checkpoints, "
        "the policy megatron-whole gives such names",
        quote(name), for_caller({", with --reverse", "", ""})));
  }

  // Returns whether to go on into the node.
  bool take(const std::string& name, const Value& node) {
    const auto* tensor = node.get_if<StoredTensor>();
    if (name.ends_with("_extra_state")) {
      if (tensor != nullptr ? numel(tensor->shape()) > 0 : !node.is<None>()) lost_.push_back(name);
      return false;
    }
    // A layer without a bias, or a tied output layer, may list None.
    if (node.is<Dict>() || node.is<None>()) return true;
    if (tensor == nullptr ||
        !is_among(last_component(name).substr(0, last_component(name).find_first_of("0123456789")),
                  {"weight", "bias", "layer_norm_weight", "layer_norm_bias", "expert_bias",
                   "gate_weight", "softmax_offset"}))
      refuse_name(name);
    place(name, tensor->entry());
    if (!is_floating_point(tensor->dtype()) || size_of(tensor->dtype()) == 1) {
      refuse(fmt::format("{} is {}, which Megatron would cast without its scales. Dequantise it",
                         quote(name), to_string(tensor->dtype())));
    }
    return false;
  }

  void place(const std::string& name, const EntryPtr& entry) {
    const std::vector<std::string_view> words = components_of(name);
    const auto from = [&](std::size_t word) {
      return name.substr(words[word].data() - name.data());
    };
    const auto number =
        words.size() > 4 && words[1] == "layers" ? index_in(words[2]) : std::nullopt;
    if (number && words[0] == "decoder") return place_in(layers_[*number], from(3), name, entry);
    const bool predicts = number && words[0] == "mtp";
    // The second is what newer models call it, though not in their checkpoints.
    if (predicts && is_among(words[3], {"transformer_layer", "mtp_model_layer"}))
      return place_in(predicting_[*number], from(4), name, entry);
    const bool is_known =
        predicts ? is_among(words[3], {"enorm", "hnorm", "eh_proj", "final_layernorm"})
                 : is_among(parent_name(name),
                            {"embedding.word_embeddings", "embedding.position_embeddings",
                             "decoder.final_layernorm", "output_layer"});
    if (!is_known) refuse_name(name);
    if (!outside_[name].emplace(kNoExpert, entry).second) refuse("two tensors are " + quote(name));
  }

  void place_in(Layer& layer, std::string key, const std::string& name, const EntryPtr& entry) {
    const auto expert = ExpertName::parse(key);
    if ((!expert && is_of_experts(key)) ||
        !is_among(components_of(key)[0],
                  {"self_attention", "mlp", "input_layernorm", "pre_mlp_layernorm"}))
      refuse_name(name);
    if (expert) key = expert->experts + "experts." + expert->own;
    if (!layer[key].emplace(expert ? expert->number : kNoExpert, entry).second)
      refuse("two tensors are " + quote(name));
  }

  template <class Map>
  void require_all_numbers(const Map& numbered, std::string_view what) const {
    for (std::int64_t number = 0; number < std::ssize(numbered); ++number) {
      if (!numbered.contains(number))
        refuse(fmt::format("of {}, number {} is missing", what, number));
    }
  }

  // Checks the experts, and gives the norms Transformer Engine's keys, whichever they came under.
  void settle(Layer& layer) const {
    const auto router = layer.find("mlp.router.weight");
    for (const auto& [key, experts] : layer) {
      if (experts.contains(kNoExpert)) continue;
      require_all_numbers(experts, "the experts in " + quote(key));
      const Shape routed = router != layer.end() ? router->second.begin()->second->shape : Shape();
      if (routed.empty() || routed[0] != std::ssize(experts))
        refuse(fmt::format("{} has {} experts, but no router for just as many", quote(key),
                           experts.size()));
    }
    for (const NormKeys& norm : norm_keys_of(layer)) {
      for (const char* last : {"weight", "bias"}) {
        auto other =
            layer.extract(std::string(norm.is_fused_in_engine ? norm.own : norm.fused) + last);
        if (other.empty()) continue;
        const std::string key = std::string(norm.is_fused_in_engine ? norm.fused : norm.own) + last;
        if (!layer.emplace(key, std::move(other.mapped())).second)
          refuse(fmt::format("a layer has both {} and {}", quote(key), quote(other.key())));
      }
    }
  }

  void require_all_weights() const {
    std::vector<LayerNames> all;
    const auto add = [&](std::string prefix, const Layer& layer) {
      all.push_back({std::move(prefix)});
      for (const auto& item : layer) all.back().keys.insert(item.first);
    };
    std::vector<std::string> others{"decoder.final_layernorm.weight"};
    for (const auto& [number, layer] : layers_)
      add(fmt::format("decoder.layers.{}.", number), layer);
    for (const auto& [number, layer] : predicting_) {
      add(fmt::format("mtp.layers.{}.transformer_layer.", number), layer);
      for (const char* module : {"enorm", "hnorm", "eh_proj", "final_layernorm"})
        others.push_back(fmt::format("mtp.layers.{}.{}.weight", number, module));
    }
    std::vector<std::string> missing = missing_weights(all);
    std::ranges::copy_if(others, std::back_inserter(missing),
                         [&](const std::string& name) { return !outside_.contains(name); });
    if (!missing.empty()) refuse("the state is no whole model: it lacks " + list_briefly(missing));
  }

  // Megatron stacks unless its arguments allow for layers that differ.
  void add_decoder() {
    std::vector<const Layer*> all;
    all.reserve(layers_.size());
    for (const auto& item : layers_) all.push_back(&item.second);
    const auto is_like_first = [&](const Layer* layer) {
      return std::ranges::equal(*layer, *all[0], [](const auto& a, const auto& b) {
        return a.first == b.first && a.second.size() == b.second.size() &&
               a.second.begin()->second->shape == b.second.begin()->second->shape;
      });
    };
    const Value* pattern = request_.catalog.surroundings.arguments.find("moe_layer_freq");
    keys_.stacks_layers =
        std::ranges::all_of(all, is_like_first) && (pattern == nullptr || !pattern->is<List>());
    if (keys_.stacks_layers) return add_keys("decoder.layers.", all, true);
    for (std::size_t number = 0; number < all.size(); ++number)
      add_keys(fmt::format("decoder.layers.{}.", number), {all[number]}, false);
  }

  void add_keys(const std::string& prefix, const std::vector<const Layer*>& layers, bool stacks) {
    for (const auto& [key, experts] : *layers[0]) {
      KeyedTensor tensor{prefix + key};
      if (stacks) tensor.counts.push_back(std::ssize(layers));
      if (!experts.contains(kNoExpert)) tensor.counts.push_back(std::ssize(experts));
      for (std::int64_t number = 0; number < std::ssize(layers); ++number) {
        for (const auto& [expert, entry] : layers[number]->at(key)) {
          if (!have_same_form(*entry, *experts.begin()->second))
            refuse(fmt::format("the parts of {} differ in dtype or shape", quote(tensor.key)));
          Shape& index = tensor.parts.emplace_back(KeyedTensor::Part{{}, entry}).index;
          if (stacks) index.push_back(number);
          if (expert != kNoExpert) index.push_back(expert);
        }
      }
      if (has_extra_state(key)) add_extra_states(parent_name(tensor.key), tensor);
      // In older versions, attention itself asks for one.
      if (key == "self_attention.linear_proj.weight")
        add_extra_states(prefix + "self_attention.core_attention", tensor);
      add_second_key(prefix, key, *layers[0], tensor);
      keys_.tensors.push_back(std::move(tensor));
    }
  }

  void add_extra_states(std::string_view module, const KeyedTensor& like) {
    for (const KeyedTensor::Part& part : like.parts) {
      keys_.extra_states.push_back(like.counts.empty()
                                       ? fmt::format("{}._extra_state/shard_0_1", module)
                                       : fmt::format("{}._extra_state/shard_{}_{}", module,
                                                     fmt::join(part.index, "."),
                                                     fmt::join(like.counts, ".")));
    }
  }

  void add_second_key(const std::string& prefix, std::string_view key, const Layer& layer,
                      const KeyedTensor& tensor) {
    for (const NormKeys& norm : norm_keys_of(layer)) {
      const std::string_view first = norm.is_fused_in_engine ? norm.fused : norm.own;
      if (norm.is_fused_in_engine == norm.is_fused_locally || !key.starts_with(first)) continue;
      KeyedTensor& second = keys_.tensors.emplace_back(tensor);
      second.key = fmt::format("{}{}{}", prefix, norm.is_fused_locally ? norm.fused : norm.own,
                               key.substr(first.size()));
      keys_.second_keys[second.key] = tensor.key;
    }
  }

  const WriteRequest& request_;
  Layer outside_;
  std::map<std::int64_t, Layer> layers_;
  std::map<std::int64_t, Layer> predicting_;
  std::vector<std::string> lost_;
  TorchDistKeys keys_;
};

}  // namespace

TorchDistKeys torch_dist_keys(const WriteRequest& request) { return KeyMaker(request).make(); }

void require_described_model(const WriteRequest& request, const TorchDistKeys& keys,
                             const std::string& config) {
  const Surroundings& source = request.catalog.surroundings;
  ModelSettings settings;
  if (!config.empty()) {
    settings = settings_in(config);
  } else {
    if (const Value* layers = source.arguments.find("num_layers"))
      settings["num_hidden_layers"] = *layers;
    if (const Value* unties = source.arguments.find("untie_embeddings_and_output_weights"))
      settings["tie_word_embeddings"] = *unties == Value(false);
  }
  for (const auto& [key, value] : source.changes) settings[key] = value;
  const auto refuse = [&](std::string_view why) {
    refuse_model(
        request,
        fmt::format(
            "by {}, {}. If that is meant, name a folder with a config.json that says so with {}",
            config.empty() ? "the run's arguments" : "config.json", why,
            for_caller({"--assets", "assets=", "SaveOptions::assets"})));
  };
  if (const auto layers = size_in(settings, "num_hidden_layers"); layers && *layers != keys.layers)
    refuse(fmt::format("the model has {} layers, but the weights have {}", *layers, keys.layers));
  if (is_set_to(settings, "tie_word_embeddings", false) && !keys.has_output_layer)
    refuse("the head is not tied to the embedding, but the weights lack \"output_layer.weight\"");
}

}  // namespace shardwright::megatron
