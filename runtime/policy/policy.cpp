#include <shardwright/policy.h>

#include <array>

#include "formats/io/file_system.h"
#include "runtime/policy/policy_rules.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

struct ShippedPolicy {
  std::string_view name;
  std::string_view yaml;
};

// The files of configs/, as shipped.cmake writes them.
constexpr std::array kShipped{
#include "shipped_policies.inc"
};

std::string read_policy_file(const std::string& path) {
  const auto file = local_file_system().open(path);
  if (static_cast<std::size_t>(file->size()) > kMaxPolicyBytes) {
    fail<PolicyError>("{}: a policy may have at most {} bytes, but this file has {}",
                      printable(path), kMaxPolicyBytes, file->size());
  }
  return file->read_string(0, file->size());
}

}  // namespace

Policy::Policy() : rules_(std::make_shared<PolicyRules>()) {}

Policy::Policy(std::shared_ptr<const PolicyRules> rules) : rules_(std::move(rules)) {}

Policy Policy::open(const std::string& path_or_name) {
  try {
    const PathKind kind = local_file_system().kind(path_or_name);
    std::string names;
    for (const ShippedPolicy& shipped : kShipped) {
      if (shipped.name == path_or_name && kind != PathKind::file) {
        return parse(shipped.yaml, path_or_name);
      }
      (names += names.empty() ? "" : ", ") += shipped.name;
    }
    if (kind == PathKind::missing) {
      fail<PolicyError>("the policy {} is neither a file nor one of the shipped policies: {}",
                        quote(path_or_name), names);
    }
    return parse(read_policy_file(path_or_name), path_or_name);
  } catch (const IoError& error) {
    fail<PolicyError>("cannot read the policy: {}", error.what());
  }
}

Policy Policy::parse(std::string_view yaml, const std::string& origin) {
  const std::string shown = printable(origin);
  return Policy(std::make_shared<PolicyRules>(parse_yaml(yaml, shown)));
}

Policy Policy::with_select(const std::string& subtree) const {
  auto rules = std::make_shared<PolicyRules>(*rules_);
  rules->set_select(subtree.substr(0, subtree.size() - (subtree.ends_with('.') ? 1 : 0)), "select");
  return Policy(std::move(rules));
}

}  // namespace shardwright
