#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include <shardwright/value.h>

#include "shard/entry.h"

namespace shardwright {

/// How a policy arrived at a name.
struct Origin {
  std::string stored_name;  ///< The name in the file.
  std::string rule;         ///< The last rule that changed it, such as "remap.yaml:7 (rename)".
  /// In the file, the names of the others that it was joined with.
  std::vector<std::string> other_sources;
  std::vector<std::string> earlier_rules;
  /// Whether other names have been made from the same one.
  bool is_part = false;
};

/// Two tensors that a format or a rule has taken to be equal, which only reading them can tell.
struct Equality {
  EntryPtr first;
  EntryPtr second;
  std::string complaint;
};

/// Where a policy finds the numbers that describe the model.
struct Surroundings {
  /// That of any `config.json` or `params.json`.
  std::string folder;
  std::map<std::string, std::int64_t> numbers;
};

/// What a checkpoint holds, known without reading payload.
struct Catalog {
  /// The state tree: plain values in place, and a StoredTensor for each tensor.
  Value root;
  /// The format's name as `convert --to` spells it.
  std::string format;
  /// Text that the file carries beside the tree, such as safetensors' `__metadata__`.
  std::map<std::string, std::string> metadata;
  /// For each leaf that a policy has moved or made, by its present name.
  std::unordered_map<std::string, Origin> origins;
  /// Tensors that were one until a format without aliases stored them apart: each copy, and the
  /// first. Another tool may have changed either since.
  std::vector<std::pair<EntryPtr, EntryPtr>> former_ties;
  /// Sentences about what the file holds and the tree lacks, which a conversion would leave behind.
  std::vector<std::string> losses;
  std::vector<Equality> equalities;
  Surroundings surroundings;
  /// The names of files in its folder that hold the same weights again, in another format.
  std::vector<std::string> copies;
  /// The names in the file of pickled modules, and of tensors with tensors as attributes. The tree
  /// lacks those attributes.
  std::vector<std::string> pickled_modules;
  /// The names in the file of each quantised tensor and of a scale that belongs to it. Applying a
  /// policy finds them, before a rule can drop either.
  std::vector<std::pair<std::string, std::string>> scaled_weights;
};

}  // namespace shardwright
