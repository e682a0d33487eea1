#pragma once

#include <set>
#include <string>

#include "runtime/names/policy/rule.h"
#include "runtime/names/policy/shard_rules.h"

namespace shardwright {

enum class Severity { error, warn, ignore };

/// A parsed policy, as the runtime uses it. All but apply() take the names that the rules left.
class PolicyRules {
 public:
  PolicyRules() = default;
  /// `open` gives the policy that the value of an `include` names.
  using Open = std::function<PolicyRules(const Setting& name)>;
  PolicyRules(const Setting& document, const Open& open);

  /// Throws a PolicyError with the line of a rule that has no inverse.
  PolicyRules reversed() const;
  /// Overrides `let`. Throws a PolicyError for a name that the policy does not have.
  void set_number(const std::string& name, std::int64_t value);

  /// Replaces `select`. `label` is as in Origin::rule.
  void set_select(std::string subtree, std::string label);
  const std::string& select_label() const { return select_label_; }

  /// Applies `select` and the rules, reading no payload, and records the origin of each moved name.
  Catalog apply(Catalog catalog) const;

  Numbers numbers_for(const Surroundings& surroundings) const { return {set_, surroundings}; }
  const ShardRules& shards() const { return shards_; }
  bool matches_wrappers() const { return matches_wrappers_; }
  bool may_resize(std::string_view name) const { return resize_.matches(name); }
  /// Whether `keep` matches the name, or one that it lies under, with or without its wrappers.
  bool keeps(std::string_view name) const;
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

  void add_step(const Setting& item);
  void include(const Setting& item, PolicyRules other);

  std::string select_;
  std::string select_label_;
  std::vector<Step> steps_;
  Lets lets_;
  std::map<std::string, std::int64_t> set_;
  // Every word in it and its includes, among which are the names of its numbers.
  std::set<std::string> words_;
  ShardRules shards_;
  // What its `join` rules undo.
  ShardRules shards_backwards_;
  // The line of a key that an `include` cannot bring along, if there is one.
  std::string own_key_place_;
  bool matches_wrappers_ = true;
  PatternList resize_;
  PatternList keep_;
  bool keeps_per_rank_ = false;
  Tolerance missing_;
  Tolerance unexpected_;
};

}  // namespace shardwright
