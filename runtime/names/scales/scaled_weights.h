#pragma once

#include <string>
#include <vector>

#include "shard/catalog.h"
#include "shard/tree.h"

// A quantised weight stores small numbers, which mean something only when multiplied by a scale
// that is stored beside them. Cast or rearranged without that scale, they still look like a weight,
// and are wrong. This file finds such pairs, and refuses what would part them. quantization.h
// multiplies them out. The folder uses only shard/.
namespace shardwright {

/// The name of each quantised tensor that has a scale, with the name of that scale. No format
/// marks them, so this goes by the names that quantisation libraries use.
std::vector<std::pair<std::string, std::string>> find_scaled_weights(const Value& root);

/// The names in the file of the leaves from which a policy made `name`. The main one comes last.
std::vector<std::string> names_in_file(const std::string& name, const Catalog& catalog);

/// For a catalog to which a policy has been applied. Throws a PolicyError if its rules have left a
/// weight beside a scale that does not fit it any more, though names and shapes say that it does.
/// `before` is the file's tensors.
void require_scales_in_step(const Catalog& catalog, const std::vector<NamedEntry>& before);

/// An error message if some of `tensors` are scaled weights that change dtype while their scales
/// are not among `taken`, and otherwise empty. Both lists have the names that the policy left, and
/// the entries of `tensors` are already cast to the dtypes in which they will be read.
std::string find_cast_without_scales(const Catalog& catalog, const std::vector<NamedEntry>& tensors,
                                     const std::vector<std::string>& taken);

}  // namespace shardwright
