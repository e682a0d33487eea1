#include "formats/megatron/config_check.h"

#include <fmt/format.h>

#include <algorithm>

#include "formats/megatron/config_shapes.h"
#include "formats/megatron/model_config.h"

namespace shardwright::megatron {
namespace {

// Takes out what the weights show for themselves, and what changes nothing that is computed.
void forget_incidentals(ModelSettings& settings) {
  for (const char* name : {"model_type", "vocab_size", "num_hidden_layers", "intermediate_size",
                           "num_experts", "moe_intermediate_size", "n_shared_experts",
                           "attention_bias", "mlp_bias", "mlp_only_layers", "decoder_sparse_step",
                           "max_position_embeddings", "num_nextn_predict_layers"})
    settings.erase(name);
  // A copy of a tied head does as well.
  if (is_set_to(settings, "tie_word_embeddings", true)) settings.erase("tie_word_embeddings");
}

std::string first_difference(const ModelSettings& given, const ModelSettings& known) {
  for (const auto& [name, value] : known) {
    if (given.contains(name) && !is_set_to(given, name, value))
      return fmt::format("its {} is {:.80}, but the source's is {:.80}", name, repr(given.at(name)),
                         repr(value));
  }
  return {};
}

// Megatron counts the tokens before the present one, and Transformers counts that one too.
bool has_window(const ModelSettings& given, const Value& window) {
  const auto* sides = sequence_in(window);
  const auto size = size_in(given, "sliding_window");
  return size && sides != nullptr && !sides->empty() && sides->front() == Value(*size - 1);
}

// Whether `given` states what the departure is about. It is then taken out of `known`.
bool settles(const ModelSettings& given, const Departure& departure, const Dict& arguments,
             ModelSettings& known) {
  if (!departure.may_be_settled) return false;
  const std::string& name = departure.argument;
  if (name == "window_size") return has_window(given, arguments.at(name));
  if (name == "no_rope_freq") return is_set_to(given, "no_rope_layer_interval", arguments.at(name));
  if (name == "position_embedding_type") known["rope_type"] = "yarn";
  if (name == "rope_scaling_factor" && is_set_to(given, "rope_scaling.factor", kDefaultRopeFactor))
    known.erase("rope_scaling.factor");
  return true;
}

// What the configuration would do to attention that the run did not.
std::string unknown_to_run(const ModelSettings& given, const Dict& arguments) {
  const auto is_off = [&](const char* name) {
    return !arguments.contains(name) || arguments.at(name).is<None>();
  };
  if (given.contains("no_rope_layer_interval") && is_off("no_rope_freq"))
    return "it has layers without rotary embeddings, but the run had none";
  const auto window = size_in(given, "sliding_window");
  const Value* length = arguments.find("seq_length");
  if (window && is_off("window_size") && length != nullptr && length->is<std::int64_t>() &&
      *window < length->as<std::int64_t>())
    return fmt::format("its sliding_window is {}, but the run attended to {} tokens", *window,
                       repr(*length));
  return {};
}

std::string against_run(const ModelSettings& given, const Dict& arguments,
                        const std::vector<NamedEntry>& weights) {
  // Older runs lack some arguments. What changes with their stand-in is not known.
  const RunDescription run = describe_run(arguments, weights, 1);
  const RunDescription other = describe_run(arguments, weights, 2);
  ModelSettings known = settings_of(run.settings);
  const ModelSettings otherwise = settings_of(other.settings);
  std::erase_if(known,
                [&](const auto& item) { return !is_set_to(otherwise, item.first, item.second); });
  forget_incidentals(known);
  if (!is_like_llama(given)) {
    // Of other models, only these mean the same.
    std::erase_if(known, [](const auto& item) {
      return !item.first.starts_with("num_") && item.first != "rms_norm_eps" &&
             item.first != "tie_word_embeddings";
    });
    return first_difference(given, known);
  }
  for (const Departure& departure : run.departures) {
    if (std::ranges::count(other.departures, departure.argument, &Departure::argument) > 0 &&
        !settles(given, departure, arguments, known))
      return "in Megatron's arguments, " + departure.why;
  }
  const std::string difference = first_difference(given, known);
  return difference.empty() ? unknown_to_run(given, arguments) : difference;
}

}  // namespace

std::string contradiction(const std::string& config, const Dict& arguments, const std::string& kept,
                          const std::vector<NamedEntry>& weights) {
  const auto is_embedding = [](const NamedEntry& weight) {
    return weight.name == "model.embed_tokens.weight" || weight.name == "transformer.wte.weight";
  };
  if (std::ranges::none_of(weights, is_embedding)) return {};
  const ModelSettings given = settings_in(config);
  if (std::string misfit = misfit_of_weights(given, weights); !misfit.empty()) return misfit;
  if (!arguments.empty()) return against_run(given, arguments, weights);
  ModelSettings known = settings_in(kept);
  forget_incidentals(known);
  return first_difference(given, known);
}

std::string open_question(const Dict& arguments, const std::vector<NamedEntry>& weights) {
  for (const Departure& departure : describe_run(arguments, weights, 1).departures) {
    if (departure.may_be_settled && departure.argument != "window_size" &&
        departure.argument != "no_rope_freq")
      return departure.why;
  }
  return {};
}

bool says_all_of(const std::string& config, const std::string& made,
                 const std::vector<NamedEntry>& weights) {
  const ModelSettings given = settings_in(config);
  return misfit_of_weights(given, weights).empty() && !given.contains("sliding_window") &&
         std::ranges::all_of(settings_in(made), [&](const auto& item) {
           return is_set_to(given, item.first, item.second);
         });
}

}  // namespace shardwright::megatron
