#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/names/policy/derivation.h"
#include "runtime/names/policy/numbers.h"
#include "runtime/names/policy/pattern.h"
#include "runtime/names/policy/setting.h"

namespace shardwright {

/// What every rule has besides its own argument.
struct RuleOptions {
  std::string name;   ///< Such as "rename".
  std::string place;  ///< Such as "remap.yaml:7".
  std::string under;
  bool optional = false;
};

/// The leaves that one rule acts on: those below its `under`, by their names from there.
class Scope {
 public:
  /// It has those of `leaves` that are below the rule's `under`.
  Scope(FlatTree& tree, const std::vector<Leaf*>& leaves, const RuleOptions& options,
        Catalog& catalog, Numbers& numbers);

  const FlatTree& tree() const { return tree_; }
  const std::string& under() const { return options_.under; }
  const std::vector<Leaf*>& leaves() const { return leaves_; }
  std::string_view name(const Leaf& leaf) const;

  /// Takes effect when the rule is done. `place` is the line to blame, if not the rule's first.
  void rename(Leaf& leaf, std::string_view new_name, const std::string& place = {});
  /// Gives a leaf's value a second name.
  void add_alias(Leaf& leaf, std::string_view name);
  /// For a layout rule. The outputs' names are relative to `under`.
  void derive(Derivation derivation);
  const std::vector<Derivation>& derivations() const { return derivations_; }
  /// Has the job compare the two before it uses the catalog.
  void require_equal(EntryPtr first, EntryPtr second, std::string_view complaint);
  /// Lets these leaves change dtype without the scales that seem to belong to them.
  void forget_scales(const std::vector<Leaf*>& leaves);
  /// Throws a PolicyError with the nearest names, unless the rule is optional. `kind` says what
  /// it looked for.
  void matched_nothing(std::string_view pattern, const std::string& place = {},
                       std::string_view kind = "name") const;
  /// The leaves that `patterns` match and `eligible` accepts. Each pattern must find one.
  std::vector<Leaf*> matching(const PatternList& patterns, std::string_view kind = "name",
                              bool (*eligible)(const Value&) = nullptr) const;
  [[noreturn]] void reject(std::string_view why, const std::string& place = {}) const;
  /// As in Origin::rule.
  std::string label(const std::string& place) const;

  Numbers& numbers;

 private:
  const std::string* lasting_label(const std::string& place);

  FlatTree& tree_;
  const RuleOptions& options_;
  Catalog& catalog_;
  std::vector<Derivation> derivations_;
  std::vector<Leaf*> leaves_;
  std::unordered_map<std::string, std::string> labels_;  // By place; the leaves point at them.
};

/// One step from a catalog to a catalog, which reads no payload. It is immutable, and shared
/// between threads.
struct Rule {
  std::function<void(Scope&)> apply;
  /// A layout rule sees only a model's tensors, and derives others from them. Any other rule
  /// renames or drops leaves, or replaces their values.
  bool changes_layout = false;
};

using RulePtr = std::shared_ptr<const Rule>;

RulePtr rule_from(std::function<void(Scope&)> apply);
RulePtr layout_rule_from(std::function<void(Scope&)> apply);

/// An item of a policy's `rules`, other than an `include`.
struct Step {
  static Step parse(const Setting& item);
  /// Takes `under`, `optional` and `only` from an item: its own, or one that includes it.
  void confine(const Setting& item);
  /// Throws a PolicyError if it has no inverse.
  Step reversed() const;
  void apply(Catalog& catalog, Numbers& numbers) const;

  RuleOptions options;
  /// Null where it does nothing.
  RulePtr forward;
  RulePtr backward;
  /// The error for running it backwards, if it cannot.
  std::string irreversible;
  Lets lets;
};

// Each takes the value of the rule's key, and has a file in rules/ and a row in rule_table.cpp.
// With `backwards`, it gives the inverse, or throws a PolicyError that says why there is none.
using ParseRule = RulePtr(const Setting& argument, bool backwards);
ParseRule parse_add_prefix, parse_cast, parse_concat, parse_drop, parse_expect, parse_join,
    parse_pad, parse_permute, parse_rename, parse_renumber, parse_reshape, parse_rotary,
    parse_slice, parse_split, parse_stack, parse_strip_prefix, parse_tie, parse_transpose,
    parse_trim, parse_unstack, parse_unwrap;

/// Throws unless the rule has that key.
void needs_to_run_backwards(const Setting& argument, std::string_view key);

/// Keeps only what lies below `subtree`, by its names from there. `label` is as in Origin::rule.
void select_subtree(Catalog& catalog, const std::string& subtree, const std::string& label);

/// Names of `leaves` from `under` on, as indented lines for a message.
std::string list_names(const std::vector<Leaf*>& leaves, std::string_view under);

}  // namespace shardwright
