#include <shardwright/policy.h>

#include "runtime/names/policy/policy_rules.h"

// Policy::open() and Policy::parse() read files, and so are in runtime/jobs/open/policy_files.cpp.
namespace shardwright {

Policy::Policy() : rules_(std::make_shared<PolicyRules>()) {}

Policy::Policy(std::shared_ptr<const PolicyRules> rules) : rules_(std::move(rules)) {}

Policy Policy::reversed() const {
  return Policy(std::make_shared<PolicyRules>(rules_->reversed()));
}

Policy Policy::followed_by(const Policy& later) const {
  auto rules = std::make_shared<PolicyRules>(*rules_);
  rules->append(later.rules());
  return Policy(std::move(rules));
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
