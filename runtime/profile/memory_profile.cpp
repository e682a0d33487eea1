#include <shardwright/memory_profile.h>

#include <cstdio>
#include <exception>
#include <tuple>

#include "runtime/profile/scope.h"
#include "shard/fail.h"

namespace shardwright {

MemoryProfile::MemoryProfile(const std::string& folder, const MemoryProfileOptions& options)
    : scope_(std::make_unique<profile::Scope>(folder, profile::ScopeOptions{options.limit})),
      exceptions_at_start_(std::uncaught_exceptions()) {}

MemoryProfile::~MemoryProfile() {
  if (scope_->is_inherited()) {
    std::ignore = scope_.release();
    return;
  }
  try {
    scope_->finish(std::uncaught_exceptions() > exceptions_at_start_ ? profile::Ending::exception
                                                                     : profile::Ending::finished);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardwright: warning: no memory profile: %s\n", error.what());
  }
}

void MemoryProfile::step() {
  if (!scope_->is_inherited()) scope_->step();
}

MemoryUse MemoryProfile::finish() {
  if (scope_->is_inherited())
    fail<UsageError>("a memory profile can be finished only by the process that started it");
  return scope_->finish(profile::Ending::finished);
}

}  // namespace shardwright
