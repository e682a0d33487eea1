#pragma once

#include "shard/catalog.h"

namespace shardwright {

struct Suggestion {
  /// A policy, with a comment on each guess and on all that it leaves.
  std::string yaml;
  /// Whether it gives exactly the model's names and shapes.
  bool is_complete = false;
};

/// Guesses, from names and shapes alone, the policy that makes `source` fit `model`.
Suggestion suggest_policy(Catalog source, const Catalog& model);

}  // namespace shardwright
