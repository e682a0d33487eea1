#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/names/rewrite/derivation.h"
#include "runtime/names/syntax/numbers.h"
#include "runtime/names/syntax/pattern.h"

// The rules that a policy can state. Each is a function `parse_NAME` in a file of this folder, and
// a row in table.cpp. drop.cpp is the smallest example.
//
// `parse_NAME` runs once, when the policy is read. It checks the rule's argument
// (syntax/setting.h), and returns a function that runs for each catalog. That function gets a
// Scope, and says through it what is to become of the leaves. It reads no payload. Everything else
// is done for it: the options `under`, `optional` and `only`, rebuilding the tree, refusing
// collisions, and taking optimizer state and scales along (rewrite/flat_tree.h).
//
// A rule that rearranges the elements of each tensor by itself can use each_tensor.h.
namespace shardwright {

/// What every rule in a policy has besides its own argument.
struct RuleOptions {
  std::string name;   ///< Such as "rename".
  std::string place;  ///< Such as "remap.yaml:7".
  std::string under;
  bool optional = false;
  /// For a rule that the user cannot edit: what to try if the names are not those it is for.
  std::string advice;
};

/// What a rule works with while it runs: the leaves below its `under`, named from there on. Changes
/// take effect together, once the rule has returned.
class Scope {
 public:
  /// It has those of `leaves` that are below the rule's `under`.
  Scope(FlatTree& tree, const Leaves& leaves, const RuleOptions& options, Catalog& catalog,
        Numbers& numbers);

  const std::string& under() const { return options_.under; }
  const std::string& advice() const { return options_.advice; }
  /// For what it says beside its tree, which a rule changes only through the leaves.
  Catalog& catalog() const { return catalog_; }
  /// All leaves in the scope, in tree order. To drop one, set its `dropped`.
  const Leaves& leaves() const { return leaves_; }
  /// A leaf's name within the scope, which is what patterns should see.
  std::string_view name(const Leaf& leaf) const;

  /// Gives a leaf a new name within the scope. Here and below, `place` is the line that messages
  /// blame, if that is not the rule's first.
  void rename(Leaf& leaf, std::string_view new_name, const std::string& place = {});
  /// Gives a leaf's value a second name.
  void add_alias(Leaf& leaf, std::string_view name);
  /// Gives a leaf a tensor that is computed from its own and from `other_sources`.
  void compute(Leaf& leaf, EntryPtr entry, std::vector<std::string> other_sources);
  /// For a layout rule: replaces tensors by others. The outputs' names are within the scope.
  void derive(Derivation derivation);
  const std::vector<Derivation>& derivations() const { return derivations_; }
  /// Has the job read and compare two tensors before it uses the catalog, and fail with `complaint`
  /// if they differ.
  void require_equal(EntryPtr first, EntryPtr second, std::string_view complaint);
  /// Lets these leaves change dtype without the scales that seem to belong to them.
  void forget_scales(const Leaves& leaves);
  /// Reports that `pattern` found no `kind`, such as no "tensor". Throws a PolicyError that lists
  /// the nearest names, unless the rule is optional.
  void matched_nothing(std::string_view pattern, const std::string& place = {},
                       std::string_view kind = "name") const;
  /// The leaves that `patterns` match and `eligible` accepts. Calls matched_nothing() for a pattern
  /// that finds none.
  Leaves matching(const PatternList& patterns, std::string_view kind = "name",
                  bool (*eligible)(const Value&) = nullptr) const;
  /// Throws a PolicyError that names the rule and its line.
  [[noreturn]] void reject(std::string_view why, const std::string& place = {}) const;
  /// The rule as messages name it, such as "remap.yaml:7 (rename)".
  std::string label(const std::string& place) const;

  /// Evaluates the rule's expressions for this checkpoint.
  Numbers& numbers;

 private:
  const std::string* lasting_label(const std::string& place);

  FlatTree& tree_;
  const RuleOptions& options_;
  Catalog& catalog_;
  std::vector<Derivation> derivations_;
  Leaves leaves_;
  std::unordered_map<std::string, std::string> labels_;  // By place; the leaves point at them.
};

/// A parsed rule. It is immutable, and may run on several threads at once.
struct Rule {
  std::function<void(Scope&)> apply;
  /// A layout rule sees only a model's tensors, and derives others from them. Any other rule
  /// renames or drops leaves, or replaces their values.
  bool changes_layout = false;
};

using RulePtr = std::shared_ptr<const Rule>;

/// A rule that renames or drops leaves, or replaces their values.
RulePtr rule_from(std::function<void(Scope&)> apply);
/// A layout rule, which works through Scope::derive().
RulePtr layout_rule_from(std::function<void(Scope&)> apply);

/// Parses the value of a rule's key, and throws a PolicyError if it is wrong. With `backwards` it
/// gives the rule's inverse, or throws a PolicyError that says why this argument has none.
using ParseRule = RulePtr(const Setting& argument, bool backwards);

/// What `--reverse` does with a rule.
enum class Inverse {
  none,       ///< It fails, since the rule loses something. The parser never gets `backwards`.
  by_parser,  ///< It runs what the parser gives for `backwards`.
};

/// What a rule does to the weights that it leaves in the catalog.
enum class Effect {
  may_change,  ///< It may rename or change them.
  preserves,   ///< They keep their names, and stand for the same numbers in the same places.
};

struct RuleKind {
  std::string_view name;
  ParseRule* parse;
  Inverse inverse;
  Effect effect = Effect::may_change;
};

/// All the rules; see table.cpp.
const std::vector<RuleKind>& rule_table();

/// Runs one rule on a catalog.
void apply_rule(const Rule& rule, const RuleOptions& options, Catalog& catalog, Numbers& numbers);

/// For a key that only the inverse needs: throws a PolicyError that says so, if `argument` lacks
/// it.
void needs_to_run_backwards(const Setting& argument, std::string_view key);

/// Names of `leaves` from `under` on, as indented lines for a message.
std::string list_names(const Leaves& leaves, std::string_view under);

}  // namespace shardwright
