#include "runtime/group/waiting/backoff.h"

#include <algorithm>
#include <thread>

namespace shardwright {
namespace {

using namespace std::chrono_literals;

// A thread that only polls hands the core back far sooner.
constexpr auto kSlowYield = 500us;
// So that trying a yield again costs a few percent, with time slices of 1 to 4 ms.
constexpr Core::Clock::duration kLongestCrowding = 100ms;
// A busy thread takes one of the first few yields. A passing one is gone by then.
constexpr auto kStillCrowdedWithin = 1ms;

class RealCore final : public Core {
 public:
  Clock::time_point now() const override { return Clock::now(); }
  void sleep(Clock::duration duration) override { std::this_thread::sleep_for(duration); }

 private:
  void yield() override { std::this_thread::yield(); }
};

}  // namespace

Core& Core::of_this_thread() {
  thread_local RealCore core;
  return core;
}

// On a core that is otherwise idle, a yield is back in a microsecond and the shortest sleep in 50.
// Beside a busy thread, every yield loses a whole time slice, but a sleeper is let in as it wakes.
void Core::give_way() {
  const Clock::time_point before = now();
  if (before < crowded_until_) return sleep(1us);
  yield();
  const Clock::time_point after = now();
  if (after - before <= kSlowYield) return;
  const bool is_still_crowded = before - crowded_until_ < kStillCrowdedWithin;
  crowded_for_ = std::min(is_still_crowded ? 4 * crowded_for_ : after - before, kLongestCrowding);
  crowded_until_ = after + crowded_for_;
}

void Backoff::pause() {
  const Core::Clock::duration waited = core_.now() - start_;
  if (waited < eager_) return core_.give_way();
  core_.sleep(std::min<Core::Clock::duration>(waited / 20, 1ms));
}

}  // namespace shardwright
