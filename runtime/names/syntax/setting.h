#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// The syntax of policies, without the meaning of any rule. Start here: yaml.cpp parses a file into
// a tree of Settings, each of which knows its line, so that every error can point at it. pattern.h
// has the wildcards in names, and numbers.h the integer expressions. This folder uses advice/, to
// suggest what a misspelt key was meant to be.
namespace shardwright {

/// The most bytes of YAML in a policy.
inline constexpr std::size_t kMaxPolicyBytes = std::size_t{1} << 20;

/// A value in a policy, with aliases and merge keys resolved. Every accessor throws a PolicyError
/// with the file and line if the value is not what it asks for.
struct Setting {
  enum class Kind { nothing, scalar, list, mapping };

  Kind kind = Kind::nothing;
  /// The file's printable name. Whoever parses the file keeps this text alive.
  std::string_view origin;
  int line = 0;
  std::string key;  ///< What it is the value of; for a list's items, the list's key.
  std::string scalar;
  std::vector<Setting> children;

  /// The file and line, such as "remap.yaml:7".
  std::string place() const;
  /// Throws a PolicyError that starts with place().
  [[noreturn]] void reject(std::string_view why) const;
  /// Rejects with "KEY takes WANTED, but this is ...".
  [[noreturn]] void expected(std::string_view wanted) const;
  /// Rejects this setting's key as an unknown `noun`, such as "rule", and suggests one of `known`.
  [[noreturn]] void reject_key(std::string_view noun,
                               const std::vector<std::string_view>& known) const;

  /// Text that is not empty.
  const std::string& text() const;
  /// A dotted name without wildcards. A trailing dot is left out.
  std::string name() const;
  bool flag() const;
  int integer() const;
  /// The position of the text among `words`.
  std::size_t one_of(const std::vector<std::string_view>& words) const;
  /// A list's items; none if the value was left out.
  std::span<const Setting> items() const;
  /// The same, but any other value stands for a list of itself.
  std::span<const Setting> one_or_more() const;

  /// Requires a mapping that has no other keys than these.
  void allow_keys(const std::vector<std::string_view>& keys) const;
  /// A mapping's value under a key. Null if there is none, or if this is no mapping.
  const Setting* find(std::string_view wanted) const;
  /// The same, for a key that is required.
  const Setting& at(std::string_view wanted) const;
};

/// `did you mean "x"?` if one of `choices` resembles `word`, or else a list of them.
std::string suggest(std::string_view word, const std::vector<std::string_view>& choices);

/// Parses one YAML document. The result refers to `origin`.
Setting parse_yaml(std::string_view yaml, std::string_view origin);

}  // namespace shardwright
