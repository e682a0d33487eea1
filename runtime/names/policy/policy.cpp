#include <shardwright/policy.h>

#include <array>
#include <filesystem>

#include "formats/store/paths.h"
#include "formats/store/store.h"
#include "runtime/names/policy/policy_rules.h"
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
  const auto file = posix_store().open(path);
  if (static_cast<std::size_t>(file->size()) > kMaxPolicyBytes) {
    fail<PolicyError>("{}: a policy may have at most {} bytes, but this file has {}",
                      printable(path), kMaxPolicyBytes, file->size());
  }
  return file->read_string(0, file->size());
}

// Reads one policy and those that it includes.
class PolicyReader {
 public:
  /// A path is relative to `folder`. Without one, only shipped policies are looked for.
  PolicyRules open(const std::string& name,
                   const std::optional<std::filesystem::path>& folder) try {
    const std::string path = folder.value_or("") / expand_path(name);
    const PathKind kind = folder ? posix_store().kind(path) : PathKind::missing;
    std::string names;
    for (const ShippedPolicy& shipped : kShipped) {
      if (shipped.name == name && kind != PathKind::file)
        return parse(shipped.yaml, name, std::nullopt);
      (names += names.empty() ? "" : ", ") += shipped.name;
    }
    if (kind == PathKind::missing) {
      fail<PolicyError>("{}the policy {} is neither a file nor one of the shipped policies: {}",
                        asker_, quote(path), names);
    }
    return parse(read_policy_file(path), path, std::filesystem::path(path).parent_path());
  } catch (const IoError& error) {
    fail<PolicyError>("{}cannot read the policy: {}", asker_, error.what());
  }

  PolicyRules parse(std::string_view yaml, const std::string& origin,
                    const std::optional<std::filesystem::path>& folder) {
    constexpr int kMostIncludes = 32;
    const std::string shown = printable(origin);
    return {parse_yaml(yaml, shown), [&](const Setting& name) {
              if (++includes_ > kMostIncludes)
                name.reject(fmt::format("there are over {} includes; does a policy include itself?",
                                        kMostIncludes));
              asker_ = name.place() + ": ";
              return open(name.text(), folder);
            }};
  }

 private:
  int includes_ = 0;
  std::string asker_;
};

}  // namespace

Policy::Policy() : rules_(std::make_shared<PolicyRules>()) {}

Policy::Policy(std::shared_ptr<const PolicyRules> rules) : rules_(std::move(rules)) {}

Policy Policy::open(const std::string& path_or_name) {
  return Policy(std::make_shared<PolicyRules>(PolicyReader().open(path_or_name, "")));
}

Policy Policy::parse(std::string_view yaml, const std::string& origin) {
  return Policy(std::make_shared<PolicyRules>(PolicyReader().parse(yaml, origin, "")));
}

Policy Policy::reversed() const {
  return Policy(std::make_shared<PolicyRules>(rules_->reversed()));
}

Policy Policy::with_number(const std::string& name, std::int64_t value) const {
  auto rules = std::make_shared<PolicyRules>(*rules_);
  rules->set_number(name, value);
  return Policy(std::move(rules));
}

Policy Policy::with_select(const std::string& subtree) const {
  auto rules = std::make_shared<PolicyRules>(*rules_);
  rules->set_select(subtree.substr(0, subtree.size() - (subtree.ends_with('.') ? 1 : 0)), "select");
  return Policy(std::move(rules));
}

}  // namespace shardwright
