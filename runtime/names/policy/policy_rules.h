#pragma once

#include <set>
#include <string>

#include "runtime/names/policy/shard_rules.h"
#include "runtime/names/rules/rule.h"

// A whole policy. Start here: PolicyRules is what the public class Policy holds. It runs `select`
// (select.cpp) and then its rules in order (step.cpp), and answers a load's questions about the
// other keys, such as `keep` and `missing`. shard_rules.h has `shard` and `mesh`, and suggest.h
// guesses a policy from two catalogs.
//
// The rules themselves are in rules/. Files are read by runtime/jobs/open/policy_files.cpp, which
// passes their text and two callbacks in.
namespace shardwright {

/// An item of a policy's `rules`, other than an `include`: a rule, its inverse and its options.
struct Step {
  static Step parse(const Setting& item);
  /// Takes `under`, `optional` and `only` from an item: its own, or one that includes it.
  void take_options(const Setting& item);
  /// Throws a PolicyError if it has no inverse.
  Step reversed() const;

  RuleOptions options;
  /// Null for a direction in which `only` skips the rule.
  RulePtr forward;
  RulePtr backward;
  /// The error for running it backwards, or empty if it can.
  std::string irreversible;
  Lets lets;
  /// The name of the shipped policy that it is part of, or empty.
  std::string shipped;
  Effect effect = Effect::may_change;
};

/// Keeps only what lies below `subtree`, by its names from there. `label` is as in Origin::rule.
void select_subtree(Catalog& catalog, const std::string& subtree, const std::string& label);

/// What a policy makes of a missing or unexpected name.
enum class Severity { error, warn, ignore };

/// A parsed policy. The methods that take a name expect it as the rules left it.
class PolicyRules {
 public:
  PolicyRules() = default;
  /// `open` gives the policy that the value of an `include` names.
  using Open = std::function<PolicyRules(const Setting& name)>;
  /// A document without `include` needs no `open`, and one that needs no config.json no
  /// `read_config`.
  explicit PolicyRules(const Setting& document, const Open& open = {},
                       ReadConfig read_config = nullptr);

  /// The policy that undoes this one. Throws a PolicyError with the line of a rule that has no
  /// inverse.
  PolicyRules reversed() const;
  /// As Policy::followed_by().
  void append(const PolicyRules& later);
  /// Overrides `let`. Throws a PolicyError for a name that the policy does not have.
  void set_number(const std::string& name, std::int64_t value);

  /// Says that this is a shipped policy, whose rules the user cannot edit.
  void set_shipped(const std::string& name);

  /// Replaces `select`. `label` is as in Origin::rule.
  void set_select(std::string subtree, std::string label);
  const std::string& select() const { return select_; }
  const std::string& select_label() const { return select_label_; }

  /// Applies `select` and the rules, reading no payload, and records the origin of each moved name.
  /// `assets` is a folder whose config.json has the numbers that the checkpoint lacks, or empty.
  /// Calls `before_changes` before the first rule, if any, that has Effect::may_change.
  Catalog apply(Catalog catalog, const std::string& assets = {},
                const std::function<void(Catalog&)>& before_changes = {}) const;

  /// Evaluates this policy's expressions for one checkpoint. Both must outlive the result.
  Numbers numbers_for(const Surroundings& surroundings, std::string assets = {}) const {
    return {set_, surroundings, read_config_, std::move(assets)};
  }
  const ShardRules& shards() const { return shards_; }
  /// Whether names match through wrappers, as they do unless `wrappers` is `exact`.
  bool matches_wrappers() const { return matches_wrappers_; }
  /// Whether `resize` lets this tensor of the target take the saved shape.
  bool may_resize(std::string_view name) const { return resize_.matches(name); }
  /// Whether `keep` matches the name, or one that it lies under, with or without its wrappers.
  bool keeps(std::string_view name) const;
  bool keeps_anything() const { return !keep_.patterns().empty(); }
  /// Whether PerRank values stay as they are where another number of ranks saved them.
  bool keeps_per_rank() const { return keeps_per_rank_; }
  Severity if_missing(std::string_view name) const { return missing_.of(name); }
  Severity if_unexpected(std::string_view name) const { return unexpected_.of(name); }

 private:
  /// The value of `missing` or `unexpected`.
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

  ReadConfig read_config_ = nullptr;
  std::string select_;
  std::string select_label_;
  std::vector<Step> steps_;
  Lets lets_;
  std::map<std::string, std::int64_t> set_;
  // Every word in the policy and its includes. set_number() refuses a name that is not among them.
  std::set<std::string> words_;
  ShardRules shards_;
  // The `shard` of the reversed policy, which cuts tensors as the `join` rules found them.
  ShardRules shards_backwards_;
  // The line of a key, such as `keep`, that bars this policy from being included. Empty if none.
  std::string own_key_place_;
  bool matches_wrappers_ = true;
  PatternList resize_;
  PatternList keep_;
  bool keeps_per_rank_ = false;
  Tolerance missing_;
  Tolerance unexpected_;
};

}  // namespace shardwright
