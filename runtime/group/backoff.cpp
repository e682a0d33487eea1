#include "runtime/group/backoff.h"

#include <algorithm>
#include <thread>

namespace shardwright {
namespace {

using namespace std::chrono_literals;

// A thread that only polls hands the core back far sooner.
constexpr auto kSlowYield = 500us;
// So that trying a yield again costs a few percent, with time slices of 1 to 4 ms.
constexpr auto kCrowdedFor = 100ms;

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
  if (const Clock::time_point after = now(); after - before > kSlowYield)
    crowded_until_ = after + kCrowdedFor;
}

void Backoff::pause() {
  const Core::Clock::duration waited = core_.now() - start_;
  if (waited < eager_) return core_.give_way();
  core_.sleep(std::min<Core::Clock::duration>(waited / 20, 1ms));
}

}  // namespace shardwright
