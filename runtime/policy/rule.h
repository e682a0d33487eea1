#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/policy/flat_tree.h"
#include "runtime/policy/pattern.h"
#include "runtime/policy/setting.h"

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
  Scope(FlatTree& tree, const RuleOptions& options);

  const FlatTree& tree() const { return tree_; }
  const std::string& under() const { return options_.under; }
  const std::vector<Leaf*>& leaves() const { return leaves_; }
  std::string_view name(const Leaf& leaf) const;

  /// Takes effect when the rule is done. `place` is the line to blame, if not the rule's first.
  void rename(Leaf& leaf, std::string_view new_name, const std::string& place = {});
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

 private:
  FlatTree& tree_;
  const RuleOptions& options_;
  std::vector<Leaf*> leaves_;
  std::unordered_map<std::string, std::string> labels_;  // By place; the leaves point at them.
};

/// One step from a catalog to a catalog. A rule renames or drops leaves, or replaces their values,
/// and reads no payload. It is immutable, and shared between threads.
class Rule {
 public:
  virtual ~Rule() = default;
  virtual void apply(Scope& scope) const = 0;
};

using RulePtr = std::shared_ptr<const Rule>;

/// An item of a policy's `rules`.
struct Step {
  static Step parse(const Setting& item);
  void apply(Catalog& catalog) const;

  RuleOptions options;
  RulePtr rule;
};

// Each takes the value of the rule's key, and has a file in rules/ and a row in rule_table.cpp.
RulePtr parse_add_prefix(const Setting& argument);
RulePtr parse_cast(const Setting& argument);
RulePtr parse_drop(const Setting& argument);
RulePtr parse_rename(const Setting& argument);
RulePtr parse_strip_prefix(const Setting& argument);
RulePtr parse_unwrap(const Setting& argument);

/// Keeps only what lies below `subtree`, by its names from there. `label` is as in Origin::rule.
void select_subtree(Catalog& catalog, const std::string& subtree, const std::string& label);

/// Names of `leaves` from `under` on, as indented lines for a message.
std::string list_names(const std::vector<Leaf*>& leaves, std::string_view under);

}  // namespace shardwright
