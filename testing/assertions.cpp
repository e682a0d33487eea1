#include <shardwright/testing.h>

#include "runtime/jobs/diff/diff.h"

namespace shardwright {
namespace {

::testing::AssertionResult none_of(const std::vector<DescribedDifference>& differences) {
  constexpr std::size_t kMostShown = 20;
  if (differences.empty()) return ::testing::AssertionSuccess() << "nothing differs";
  ::testing::AssertionResult result = ::testing::AssertionFailure();
  result << differences.size() << (differences.size() == 1 ? " difference:" : " differences:");
  for (std::size_t i = 0; i < std::min(differences.size(), kMostShown); ++i) {
    result << "\n  " << differences[i].sentence;
  }
  if (differences.size() > kMostShown) {
    result << "\n  and " << differences.size() - kMostShown << " more";
  }
  return result;
}

}  // namespace

::testing::AssertionResult states_equal(const Dict& first, const Dict& second, const Group& group) {
  return none_of(describe_differences({.state = first}, {.state = second}, {group}));
}

::testing::AssertionResult equals_checkpoint(const Dict& state, const std::string& path,
                                             const Group& group, const Policy& policy) {
  return none_of(describe_differences({.state = state}, {path}, {group, policy}));
}

}  // namespace shardwright
