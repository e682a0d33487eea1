#pragma once

#include <map>
#include <string>

#include "runtime/names/rewrite/flat_tree.h"

// A Transformers model's file has only one of its tied tensors. The model's class knows the others,
// and config.json says whether they are tied. This is what can be told of them without the class.
namespace shardwright {

inline constexpr const char* kTieSetting = "tie_word_embeddings";

// By Transformers' usual names.
bool is_input_embedding(std::string_view tensor);
bool is_output_embedding(std::string_view tensor);

class StatedTies {
 public:
  /// `config` must outlive it.
  explicit StatedTies(const std::map<std::string, ConfigValue>& config) : config_(config) {}

  bool are_stated() const { return setting(kTieSetting) != nullptr; }
  /// Where they are not stated, the class decides.
  bool may_exist() const;
  /// The same, and the class has a head that predicts tokens.
  bool may_have_tied_head() const;
  bool has_encoder_and_decoder() const;
  /// Whether turning the setting off does no more than give the head a weight of its own. It also
  /// ends BART's, BERT's and Zamba's other ties, and T5's scaling of its logits.
  bool are_only_of_the_head(const std::map<std::string, Leaf*>& tensors) const;

 private:
  const ConfigValue* setting(const std::string& name) const;
  bool mentions(const std::string& name, std::initializer_list<std::string_view> words) const;

  const std::map<std::string, ConfigValue>& config_;
};

}  // namespace shardwright
