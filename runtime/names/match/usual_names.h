#pragma once

#include <string>
#include <vector>

#include "shard/catalog.h"

// Lightning, torchtitan and DeepSpeed each have their own names for the parts of a training state.
// A load may ask for those parts by the usual names all the same: "model", "optimizer",
// "scheduler", "scaler" and "step". A name that the checkpoint has itself is never touched.
namespace shardwright {

/// Whether the tree is such a tool's.
bool has_names_of_a_tool(const Catalog& catalog);

/// Gives the parts that `keys` ask for by their usual names those names.
void give_usual_names(Catalog& catalog, const std::vector<std::string>& keys);

/// For a target that is just a model: keeps only the model of such a state, if the tensor called
/// `name` lies there.
void keep_model_with(Catalog& catalog, const std::string& name);

}  // namespace shardwright
