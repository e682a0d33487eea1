#pragma once

#include "runtime/profile/account.h"

namespace shardwright::profile {

/// With fewer, a warm-up cannot be told from growth.
inline constexpr std::int64_t kLeastSteps = 5;

/// What the steps of a scope left behind. The vectors are by site.
struct Growth {
  /// All 0 unless the growth is steady.
  std::vector<double> per_step;
  /// What stays, and is not part of the steady growth.
  std::vector<double> warm_up;
  std::int64_t warm_up_steps = 0;
};

Growth find_growth(const Statement& statement);

}  // namespace shardwright::profile
