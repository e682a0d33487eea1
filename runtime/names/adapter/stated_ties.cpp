#include "runtime/names/adapter/stated_ties.h"

#include <algorithm>
#include <array>

#include "shard/tree.h"

namespace shardwright {

bool is_input_embedding(std::string_view tensor) {
  constexpr std::array kNames{"embed_tokens", "wte",    "word_embeddings", "embed_in",
                              "embeddings",   "shared", "tok_embeddings"};
  return last_component(tensor) == "weight" &&
         std::ranges::count(kNames, last_component(parent_name(tensor))) > 0;
}

bool is_output_embedding(std::string_view tensor) {
  const std::string_view module = last_component(parent_name(tensor));
  return last_component(tensor) == "weight" && (module == "lm_head" || module == "proj_out");
}

// Of the whole model, or else of its language model.
const ConfigValue* StatedTies::setting(const std::string& name) const {
  for (const std::string& key : {name, "text_config." + name}) {
    if (const auto found = config_.find(key); found != config_.end()) return &found->second;
  }
  return nullptr;
}

bool StatedTies::mentions(const std::string& name,
                          std::initializer_list<std::string_view> words) const {
  const ConfigValue* found = setting(name);
  const std::string text = found != nullptr ? repr(found->value) : "";
  return std::ranges::any_of(words, [&](auto word) { return text.find(word) != text.npos; });
}

bool StatedTies::may_exist() const { return !are_stated() || setting(kTieSetting)->number != 0; }

bool StatedTies::may_have_tied_head() const {
  if (setting("architectures") == nullptr) return are_stated() && may_exist();
  return may_exist() && mentions("architectures", {"LM", "Generation", "PreTraining"});
}

bool StatedTies::has_encoder_and_decoder() const {
  return mentions("is_encoder_decoder", {"True"});
}

bool StatedTies::are_only_of_the_head(const std::map<std::string, Leaf*>& tensors) const {
  // Such a head has a bias that is tied too.
  const auto is_of_berts_head = [](const auto& item) {
    return item.first.find("cls.predictions.") != std::string::npos ||
           item.first.ends_with("lm_head.dense.weight");
  };
  return !has_encoder_and_decoder() && !mentions("architectures", {"MaskedLM", "PreTraining"}) &&
         !mentions("model_type", {"zamba", "bert", "prophetnet", "marian"}) &&
         std::ranges::none_of(tensors, is_of_berts_head);
}

}  // namespace shardwright
