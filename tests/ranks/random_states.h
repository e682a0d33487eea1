#pragma once

#include "tests/ranks/states.h"
#include "tests/support/dice.h"

namespace shardwright::test {

// Ranks that roll equal dice make choices that fit together.

/// Of 0 to 4 dimensions and many dtypes, some without elements. A `large` one has 0.2 to 4 MB.
Pattern random_pattern(Dice& dice, std::string name, bool large);

/// A mesh of 1 to 3 dimensions over some of the ranks in any order, or a list of boxes, some with
/// replicas. Every element is on some rank.
Sharding random_sharding(Dice& dice, const Shape& shape);

/// Two ways to hold the same patterns: one with their values, and a blank one that may have other
/// dtypes, and may want elements twice or not at all.
struct RandomCase {
  explicit RandomCase(Dice& dice, Device source_device = test_device(),
                      Device target_device = test_device());

  TestState source;
  TestState target;
};

}  // namespace shardwright::test
