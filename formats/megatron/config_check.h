#pragma once

#include "shard/tree.h"

// Whether the text of a `config.json` describes the model of a Megatron checkpoint.
namespace shardwright::megatron {

/// How `config` contradicts the weights, or else the run's `arguments`, or without those the
/// config.json that the checkpoint has `kept`. It is the end of a sentence, and empty if there is
/// no contradiction, or if the weights lack Transformers' names.
std::string contradiction(const std::string& config, const Dict& arguments, const std::string& kept,
                          const std::vector<NamedEntry>& weights);

/// What `arguments` leave open, so that no check can show a `config.json` to be right. It is the
/// end of a sentence, or empty.
std::string open_question(const Dict& arguments, const std::vector<NamedEntry>& weights);

/// Whether `config` fits the weights, and has all the settings of `made`, with the same values.
bool says_all_of(const std::string& config, const std::string& made,
                 const std::vector<NamedEntry>& weights);

}  // namespace shardwright::megatron
