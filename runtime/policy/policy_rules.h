#pragma once

#include <string>

#include <shardwright/sharding.h>

#include "runtime/policy/rule.h"
#include "shard/catalog.h"

namespace shardwright {

enum class Severity { error, warn, ignore };

/// A parsed policy, as the runtime uses it. All but apply() take the names that the rules left.
class PolicyRules {
 public:
  PolicyRules() = default;
  explicit PolicyRules(const Setting& document);

  /// Replaces `select`. `label` is as in Origin::rule.
  void set_select(std::string subtree, std::string label);
  const std::string& select_label() const { return select_label_; }

  /// Applies `select` and the rules, reading no payload, and records the origin of each moved name.
  Catalog apply(Catalog catalog) const;

  /// The placement over a line of ranks where no target decides. Scalars are replicated.
  Placement placement(std::string_view name, const Shape& shape) const;
  bool matches_wrappers() const { return matches_wrappers_; }
  bool may_resize(std::string_view name) const { return resize_.matches(name); }
  bool keeps(std::string_view name) const { return keep_.matches(name); }
  /// Whether PerRank values stay as they are where another number of ranks saved them.
  bool keeps_per_rank() const { return keeps_per_rank_; }
  Severity if_missing(std::string_view name) const { return missing_.of(name); }
  Severity if_unexpected(std::string_view name) const { return unexpected_.of(name); }

 private:
  struct Tolerance {
    Severity severity = Severity::error;
    PatternList ignored;

    static Tolerance parse(const Setting& setting);
    Severity of(std::string_view name) const {
      return ignored.matches(name) ? Severity::ignore : severity;
    }
  };

  void add_placement(const Setting& item);

  std::string select_;
  std::string select_label_;
  std::vector<Step> steps_;
  PatternList shard_patterns_;
  std::vector<Placement> placements_;  // One for each of those patterns.
  bool matches_wrappers_ = true;
  PatternList resize_;
  PatternList keep_;
  bool keeps_per_rank_ = false;
  Tolerance missing_;
  Tolerance unexpected_;
};

}  // namespace shardwright
