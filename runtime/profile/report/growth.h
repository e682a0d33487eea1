#pragma once

#include "runtime/profile/record/tracker.h"

// Tells a leak from a warm-up, by what each site holds at the end of each step.
//
// The steps are cut into four quarters, and the first is left to the warm-up. A site's *floor* in a
// quarter is the least that it holds there, which ignores whatever comes and goes above it. A site
// grows steadily if its floor rises from the second quarter to the third, and again to the fourth.
// What a site holds in the end, less such growth, is its warm-up.
namespace shardwright::profile {

/// With fewer steps, a warm-up cannot be told from growth.
inline constexpr std::int64_t kLeastSteps = 5;

/// What the steps of a scope left behind. The vectors hold bytes, by the index of the site.
struct Growth {
  /// All 0 unless the growth is steady.
  std::vector<double> per_step;
  /// What stays, and is not part of the steady growth.
  std::vector<double> warm_up;
  /// The step by which 95% of the warm-up was there; 0 if there is none to speak of.
  std::int64_t warm_up_steps = 0;
};

Growth find_growth(const SiteTotals& totals);

}  // namespace shardwright::profile
