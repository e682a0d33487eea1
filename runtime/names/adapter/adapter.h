#pragma once

#include <map>
#include <string>

#include "shard/catalog.h"

// Merging a PEFT LoRA adapter into a catalog, whose weights then become computed entries. Start
// here: parse_adapter() sorts an adapter's tensors, and merge.h finds their weights.
namespace shardwright {

/// What LoRA adds to one module's weight: scale * (b @ a).
struct LoraUpdate {
  /// As PEFT saves them: [rank, inputs, ...] and [outputs, rank, ...].
  EntryPtr a;
  EntryPtr b;
  /// What it adds to the module's bias, before the scale, or null.
  EntryPtr bias;
  double scale = 1;
  bool is_embedding = false;
  /// The adapter's own names for those.
  std::vector<std::string> sources;
};

/// A tensor that an adapter has whole.
struct WholeTensor {
  EntryPtr entry;
  std::string source;
  /// Whether it belongs to one of `modules_to_save`. PEFT copies such a module, so its tensors are
  /// tied to nothing. The others are loaded into the model's own.
  bool is_of_copy = false;
};

/// Its names are the model's, without PEFT's additions.
struct Adapter {
  std::string path;
  std::map<std::string, LoraUpdate> updates;        ///< By the name of the module.
  std::map<std::string, WholeTensor> replacements;  ///< By the name of the tensor.
  /// Whether the last module that PEFT adapted held its weight as [inputs, outputs].
  bool fan_in_fan_out = false;
  /// Whether tied weights share their update.
  bool keeps_ties = false;
};

/// From `adapter_config.json` and the tensors beside it. Throws FormatError for an adapter that is
/// damaged, or that is of a kind which cannot be merged.
Adapter parse_adapter(const std::string& path, const Value& config, const Value& tensors);

}  // namespace shardwright
