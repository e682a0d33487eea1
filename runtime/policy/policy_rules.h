#pragma once

#include <string>

#include <shardwright/sharding.h>

#include "shard/catalog.h"

namespace shardwright {

enum class Severity { error, warn, ignore };

/// A parsed policy, as the runtime uses it. All but apply() take the names that the rules left.
class PolicyRules {
 public:
  /// Applies `select` and the rules, reading no payload, and records the origin of each moved name.
  Catalog apply(Catalog catalog) const;

  /// The placement over a line of ranks where no target decides. Scalars are replicated.
  Placement placement(std::string_view name, const Shape& shape) const;
  bool matches_wrappers() const;
  bool may_resize(std::string_view name) const;
  bool keeps(std::string_view name) const;
  Severity if_missing(std::string_view name) const;
  Severity if_unexpected(std::string_view name) const;
};

}  // namespace shardwright
