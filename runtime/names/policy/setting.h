#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// The most bytes of YAML in a policy.
inline constexpr std::size_t kMaxPolicyBytes = std::size_t{1} << 20;

/// A value in a policy, with aliases and merge keys resolved. Every accessor throws a PolicyError
/// with the file and line if the value is not what it asks for.
struct Setting {
  enum class Kind { nothing, scalar, list, mapping };

  Kind kind = Kind::nothing;
  std::string_view origin;  ///< The file's printable name, which whoever parsed it keeps.
  int line = 0;
  std::string key;  ///< What it is the value of; for a list's items, the list's key.
  std::string scalar;
  std::vector<Setting> children;

  /// Such as "remap.yaml:7".
  std::string place() const;
  [[noreturn]] void reject(std::string_view why) const;
  /// Rejects with "KEY takes WANTED, but this is ...".
  [[noreturn]] void expected(std::string_view wanted) const;

  /// Not empty.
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
  const Setting* find(std::string_view wanted) const;
  const Setting& at(std::string_view wanted) const;
};

/// `did you mean "x"?` if one of `choices` resembles `word`, or else a list of them.
std::string suggest(std::string_view word, const std::vector<std::string_view>& choices);

/// Parses one YAML document. The result refers to `origin`.
Setting parse_yaml(std::string_view yaml, std::string_view origin);

}  // namespace shardwright
