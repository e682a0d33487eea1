#include "runtime/jobs/write/legs.h"

#include <algorithm>

namespace shardwright {

// A kill should lose little of the work so far, and never over half. But a meeting waits for the
// slowest request of any rank, and that should take little of the time.
double Legs::choose_next() const {
  constexpr double kUsualSeconds = 30;
  constexpr double kLongestSeconds = 300;
  const double so_far = all_legs_.seconds();
  const double meeting = this_leg_.seconds() - seconds_;
  return std::max(std::clamp(so_far / 8, kFirstSeconds, kUsualSeconds),
                  std::min({meeting * 25, so_far, kLongestSeconds}));
}

}  // namespace shardwright
