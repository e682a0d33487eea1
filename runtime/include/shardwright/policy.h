#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace shardwright {

class PolicyRules;

/// Says how a checkpoint's names and layouts are brought into line with a target's.
/// docs/reference/policies.md describes the language.
///
/// A policy is immutable and cheap to copy. Making one is not collective, and throws PolicyError
/// with the file and line of any fault.
class Policy {
 public:
  /// No rules: names match exactly or through wrappers, and any mismatch is an error.
  Policy();
  /// Reads a YAML file, or takes the shipped policy of that name.
  static Policy open(const std::string& path_or_name);
  /// Parses YAML text. Error messages call the text `origin`, and files that it includes are looked
  /// for from the working directory.
  static Policy parse(std::string_view yaml, const std::string& origin = "policy");

  /// A copy that keeps only `subtree` of the checkpoint, in place of the policy's own `select`.
  Policy with_select(const std::string& subtree) const;
  /// A copy in which `name` stands for `value`, whatever the policy or `config.json` says. Throws
  /// PolicyError if the policy does not use that name.
  Policy with_number(const std::string& name, std::int64_t value) const;
  /// The policy that undoes this one. Throws PolicyError with the line of a rule that has no
  /// inverse.
  Policy reversed() const;
  /// A copy that goes on with the rules of `later`, and also ignores the names that `later` lists
  /// as `missing` or `unexpected`. Its other keys are not used, and a `select` is a PolicyError.
  Policy followed_by(const Policy& later) const;

  /// For the library's own use.
  const PolicyRules& rules() const { return *rules_; }

 private:
  explicit Policy(std::shared_ptr<const PolicyRules> rules);

  std::shared_ptr<const PolicyRules> rules_;
};

}  // namespace shardwright
