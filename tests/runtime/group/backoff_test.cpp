#include "runtime/group/waiting/backoff.h"

#include <gtest/gtest.h>

namespace shardwright::test {
namespace {

using namespace std::chrono_literals;

// Linux in simulated time: sleeps end 50 µs late, and a busy neighbour keeps a yielded core 4 ms.
class SimulatedCore final : public Core {
 public:
  Clock::time_point now() const override { return now_; }
  void sleep(Clock::duration duration) override {
    now_ += duration + 50us;
    ++sleeps;
  }

  /// How long `count` waits take, each for an answer that comes after `delay`.
  Clock::duration wait(int count, Clock::duration delay) {
    const Clock::time_point start = now_;
    for (int i = 0; i < count; ++i) {
      const Clock::time_point answer = now_ + delay;
      for (Backoff backoff(500us, *this); now_ < answer;) backoff.pause();
    }
    return now_ - start;
  }

  bool has_busy_neighbour = false;
  int sleeps = 0;

 private:
  void yield() override { now_ += has_busy_neighbour ? 4000us : 1us; }

  Clock::time_point now_{1h};
};

TEST(Backoff, ShortWaitsOnAnIdleCoreNeverSleep) {
  SimulatedCore core;
  EXPECT_EQ(core.wait(1000, 20us), 20ms);
  EXPECT_EQ(core.sleeps, 0);
}

TEST(Backoff, ABusyNeighbourDoesNotCostATimeSliceForEachWait) {
  SimulatedCore core;
  core.has_busy_neighbour = true;
  EXPECT_LT(core.wait(10'000, 20us) / 10'000, 60us);
}

TEST(Backoff, WaitsAreQuickAgainOnceTheNeighbourHasGone) {
  SimulatedCore core;
  core.has_busy_neighbour = true;
  core.wait(10, 20us);
  core.has_busy_neighbour = false;
  core.wait(1, 200ms);
  EXPECT_EQ(core.wait(1000, 20us), 20ms);
}

TEST(Backoff, APassingNeighbourSlowsFewWaits) {
  SimulatedCore core;
  for (int visit = 0; visit < 5; ++visit) {
    core.has_busy_neighbour = true;
    core.wait(1, 20us);
    core.has_busy_neighbour = false;
    EXPECT_LT(core.wait(1000, 20us), 23ms);
  }
}

TEST(Backoff, ALongWaitPollsAboutOnceAMillisecond) {
  SimulatedCore core;
  EXPECT_LT(core.wait(1, 10s), 10s + 2ms);
  EXPECT_LT(core.sleeps, 10'000);
}

}  // namespace
}  // namespace shardwright::test
