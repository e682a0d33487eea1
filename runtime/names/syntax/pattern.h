#pragma once

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/names/syntax/setting.h"

namespace re2 {
class RE2;
}

namespace shardwright {

/// A whole name with wildcards: `*` for any text, as little as will do, and `{label}` for one
/// component. A leading `*.` also matches nothing. Matching is linear in the name.
class Pattern {
 public:
  explicit Pattern(const Setting& setting);

  const std::string& text() const { return text_; }
  /// Where the policy has it, such as "remap.yaml:7".
  const std::string& place() const { return place_; }
  /// The label of each wildcard, in order, with "*" for a star.
  const std::vector<std::string>& wildcards() const { return wildcards_; }

  bool matches(std::string_view name) const;
  /// What each wildcard took, if the name matches.
  std::optional<std::vector<std::string_view>> capture(std::string_view name) const;

 private:
  std::string text_;
  std::string place_;
  std::vector<std::string> wildcards_;
  std::shared_ptr<const re2::RE2> regex_;  // Null without wildcards.
};

/// Patterns in order. Those without wildcards are looked up in a hash table, so a list may have
/// thousands.
class PatternList {
 public:
  PatternList() = default;
  /// From one pattern or a list of them.
  explicit PatternList(const Setting& setting);

  /// The same, but rejects an empty list.
  static PatternList required(const Setting& setting);

  void add(Pattern pattern);
  const std::vector<Pattern>& patterns() const { return patterns_; }
  /// The position of the first pattern that matches.
  std::optional<std::size_t> find(std::string_view name) const;
  bool matches(std::string_view name) const { return find(name).has_value(); }

 private:
  std::vector<Pattern> patterns_;
  std::unordered_map<std::string, std::size_t> literals_;
  std::vector<std::size_t> with_wildcards_;
};

/// A name to be made from what a pattern's wildcards took. Each `{label}` stands for the pattern's
/// wildcard of that label, and each `*` for its next `*`.
class NameTemplate {
 public:
  NameTemplate(const Setting& setting, const Pattern& from);
  /// The name for what Pattern::capture() gave.
  std::string fill(const std::vector<std::string_view>& captures) const;

 private:
  std::vector<std::string> literals_;  // Before, between and after the wildcards.
  std::vector<std::size_t> captures_;
};

}  // namespace shardwright
