#include <shardwright/policy.h>

namespace shardwright {

Policy::Policy(std::shared_ptr<const PolicyRules> rules) : rules_(std::move(rules)) {}

}  // namespace shardwright
