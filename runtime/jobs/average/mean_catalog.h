#pragma once

#include <string>
#include <vector>

#include "shard/catalog.h"

namespace shardwright {

struct WeightedSource {
  std::string path;
  Catalog catalog;
  double weight = 1;
};

/// The last source's catalog, with the mean of all in the place of each tensor that has one. Its
/// `equalities` are the tensors that must be the same in all. Throws MismatchError if the sources
/// do not fit each other. Reads no payload.
Catalog mean_catalog(std::vector<WeightedSource> sources, bool matches_wrappers);

}  // namespace shardwright
