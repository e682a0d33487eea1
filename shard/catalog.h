#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <shardwright/value.h>

#include "shard/entry.h"

// shard/ holds the values and the arithmetic that everything else is built on. It does no I/O, and
// knows nothing of formats, MPI or CUDA.
//
// Start here. Opening a checkpoint gives a Catalog: its state tree (<shardwright/value.h>, tree.h)
// with an Entry in the place of each tensor (entry.h). An entry says which stored bytes fill a box
// of the tensor, as a list of Pieces (piece.h), and plan.h turns pieces into reads. views.h wraps
// entries to transpose, cut or join them without reading anything, and computation.h to do
// arithmetic on them. For writing, layout.h describes where each byte of a new file comes from.
//
// The rest is small helpers: dotted names (names.h), errors and their wording (fail.h, show.h,
// caller.h), and the encodings that checkpoints and ranks share (binary.h, tree_codec.h).
namespace shardwright {

/// Where a name that a policy has changed came from. Reports use it to point at the rule.
struct Origin {
  std::string stored_name;  ///< The name in the file.
  std::string rule;         ///< The last rule that changed it, such as "remap.yaml:7 (rename)".
  /// If rules joined several tensors, the names of the others in the file.
  std::vector<std::string> other_sources;
  /// The rules that changed it before `rule`, in order.
  std::vector<std::string> earlier_rules;
  /// Whether a rule split the stored tensor, so that this is one of several parts.
  bool is_part = false;
  /// Whether a layout rule has made it.
  bool is_rearranged = false;
};

/// Two tensors that a format or a rule assumes to be equal. A job reads and compares them before it
/// uses the catalog, and fails with `complaint` if they differ.
struct Equality {
  EntryPtr first;
  EntryPtr second;
  std::string complaint;
};

/// What a configuration file, such as `config.json`, has under one name.
struct ConfigValue {
  /// Set for an integer, and for a flag as 0 or 1.
  std::optional<std::int64_t> number;
  bool is_null = false;
  /// For messages about anything else: what it is, such as `the text "2"`, and its file's path.
  std::string description;
  std::string path;
  /// As the file has it.
  Value value;
};

/// Where a policy finds the numbers that describe the model, such as its count of heads.
struct Surroundings {
  /// The checkpoint's folder, in which a `config.json` or `params.json` may lie.
  std::string folder;
  /// The index or file that the checkpoint was opened by, if that is known. The files beside it
  /// describe this checkpoint only while it is unchanged.
  std::shared_ptr<const SourceFile> opened_by;
  /// The numbers that the checkpoint itself holds, such as Megatron's "args.hidden_size".
  std::map<std::string, std::int64_t> numbers;
  /// The integers and flags of `config.json` that an adapter has changed, with their new values.
  std::map<std::string, Value> changes;
  /// The arguments of the run that trained the model, if the checkpoint records them.
  Dict arguments;
  /// The text of a `config.json` that the checkpoint itself holds, or empty.
  std::string config;
};

/// What a checkpoint holds, known without reading payload.
struct Catalog {
  /// How a policy arrived at `name`, or null if the file has the leaf under that very name.
  const Origin* origin_of(const std::string& name) const {
    const auto found = origins.find(name);
    return found != origins.end() ? &found->second : nullptr;
  }

  /// The state tree: plain values in place, and a StoredTensor for each tensor.
  Value root;
  /// The format's name as `convert --to` spells it.
  std::string format;
  /// For the folder of a training step, the tool whose layout it has, such as "Trainer". `format`
  /// is then that of the model.
  std::string tool;
  /// Text that the file carries beside the tree, such as safetensors' `__metadata__`.
  std::map<std::string, std::string> metadata;
  /// For each leaf that a policy has moved or made, by its present name.
  std::unordered_map<std::string, Origin> origins;
  /// Tensors that were tied until a format without aliases stored them apart, as pairs of a copy
  /// and its original. They need not be equal any more, since another tool may have edited the
  /// file.
  std::vector<std::pair<EntryPtr, EntryPtr>> former_ties;
  /// Sentences about what the file holds and the tree lacks, which a conversion would leave behind.
  std::vector<std::string> losses;
  /// What must be compared before the catalog can be trusted.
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
  /// The weights that have been dequantised, and those that an adapter has changed, by the names
  /// that they had then.
  std::vector<std::string> dequantized;
  std::vector<std::string> merged;
  /// Sentences for the job's report, about what computing those has done that may surprise.
  std::vector<std::string> warnings;
};

}  // namespace shardwright
