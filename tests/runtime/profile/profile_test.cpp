#include <gtest/gtest.h>

#include <bit>
#include <functional>
#include <numeric>
#include <random>

#include "runtime/profile/report/growth.h"
#include "runtime/profile/report/symbols.h"

namespace shardwright::profile {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

// A site's bytes after each step, from 1 on.
using Level = std::function<std::int64_t(std::int64_t)>;

// Without `touched`, all that is allocated has been.
Growth growth_of(std::int64_t steps, const std::vector<Level>& levels, const Level& touched = {}) {
  SiteTotals totals{.steps = steps};
  for (const Level& level : levels) {
    Site& site = totals.sites.emplace_back();
    for (std::int64_t step = 1; step <= steps; ++step) {
      const std::int64_t bytes = level(step);
      site.history.push_back({step, {bytes, touched ? touched(step) : bytes}});
    }
  }
  return find_growth(totals);
}

double rate_of(const Growth& growth) {
  return std::reduce(growth.per_step.begin(), growth.per_step.end());
}

std::int64_t leak(std::int64_t step) { return step * kMiB; }
std::int64_t late_buffer(std::int64_t step) { return step >= 25 ? 900 * kMiB : 0; }
std::int64_t cleared_each_epoch(std::int64_t step) { return step % 7 * 50 * kMiB; }
Level cache(std::int64_t steps) {
  return [steps](std::int64_t step) { return std::min(step, steps) * 10 * kMiB; };
}

TEST(Growth, ALeakIsFoundBesideLargerThingsThatAreNone) {
  const Growth growth = growth_of(40, {cache(4), late_buffer, leak, cleared_each_epoch});
  EXPECT_EQ(growth.per_step, (std::vector<double>{0, 0, kMiB, 0}));
  EXPECT_EQ(growth.warm_up, (std::vector<double>{40 * kMiB, 900 * kMiB, 0, 0}));
}

TEST(Growth, AWarmUpIsNoneEvenIfItTakesMostOfTheSteps) {
  for (const std::int64_t steps : {1, 4, 16, 26, 32}) {
    const Growth growth = growth_of(40, {cache(steps)});
    EXPECT_EQ(rate_of(growth), 0) << steps;
    EXPECT_NEAR(growth.warm_up_steps, steps, 2);
  }
}

TEST(Growth, BatchesOfRandomSizesAreNone) {
  std::mt19937 random(1);
  const Level batch = [&](std::int64_t) { return random() % (64 * kMiB); };
  for (int trial = 0; trial < 300; ++trial) EXPECT_EQ(rate_of(growth_of(20 + trial, {batch})), 0);
}

TEST(Growth, ALeakOnceAnEpochIsSpreadOverItsSteps) {
  EXPECT_EQ(rate_of(growth_of(80, {[](std::int64_t step) { return step / 10 * 10 * kMiB; }})),
            kMiB);
}

TEST(Growth, AVectorThatDoublesGrowsAsItIsFilled) {
  const Level capacity = [](std::uint64_t step) { return std::bit_ceil(step) * kMiB; };
  for (const std::int64_t steps : {12, 32, 40, 100})
    EXPECT_EQ(rate_of(growth_of(steps, {capacity}, leak)), kMiB) << steps;
}

TEST(Growth, ALeakHasItsRateHoweverSeldomItsPagesAreLookedAt) {
  for (std::int64_t first = 1; first <= 32; ++first) {
    for (std::int64_t last = first; last <= 32; ++last) {
      const Level seen = [=](std::int64_t step) {
        return leak(step < first || step > last ? step : first - 1);
      };
      ASSERT_EQ(rate_of(growth_of(32, {leak}, seen)), kMiB) << first << " to " << last;
    }
  }
}

TEST(Growth, ALeakThatMovesFromSiteToSiteIsFoundInTheirSum) {
  std::vector<Level> sites(40);
  for (int i = 0; i < 40; ++i) sites[i] = [i](std::int64_t step) { return step > i ? kMiB : 0; };
  EXPECT_NEAR(rate_of(growth_of(40, sites)), kMiB, 1);
}

TEST(Growth, MemoryThatPassesFromOneSiteToAnotherIsNone) {
  EXPECT_EQ(rate_of(growth_of(40, {leak, [](std::int64_t step) { return leak(40 - step); }})), 0);
}

TEST(Growth, TakesFiveSteps) {
  EXPECT_EQ(rate_of(growth_of(4, {leak})), 0);
  EXPECT_EQ(rate_of(growth_of(5, {leak})), kMiB);
}

TEST(Growth, ALongRunKeepsFewStepsAndTheSameRate) {
  Tracker tracker;
  const Stack stack(Memory::heap, nullptr, nullptr);
  for (std::uintptr_t step = 1; step <= 5000; ++step) {
    tracker.add(step * 4096, 1000, 0, stack);
    tracker.step(0, {});
  }
  const SiteTotals totals = tracker.totals();
  ASSERT_EQ(totals.sites.size(), 1);
  EXPECT_LE(totals.sites[0].history.size(), 512);
  EXPECT_EQ(rate_of(find_growth(totals)), 1000);
}

TEST(SmallBlocks, AgreeWithAMap) {
  std::mt19937 random(1);
  SmallBlocks blocks;
  std::map<std::uintptr_t, std::uint32_t> expected;
  for (std::uint32_t turn = 1; turn < 50000; ++turn) {
    const std::uintptr_t address = 16 * (1 + random() % 5000);
    const std::uint32_t size = blocks.take(address).value_or(SmallBlock()).size;
    ASSERT_EQ(size, std::exchange(expected[address], size == 0 ? turn : 0));
    if (size == 0) blocks.insert({address, turn});
  }
}

TEST(PlainName, KeepsOnlyTheQualifiedName) {
  EXPECT_EQ(plain_name("void a::B<int, c::D<(E)1> >::f<char>(int (*)(long)) const &"), "a::B::f");
  EXPECT_EQ(plain_name("(anonymous namespace)::f[abi:cxx11](int) [clone .cold]"), "f");
  EXPECT_EQ(plain_name("f(int)::{lambda(int)#1}::operator()(int) const"),
            "f::{lambda#1}::operator()");
  EXPECT_EQ(plain_name("bool a::operator< <int>(A const&)"), "a::operator<");
  EXPECT_EQ(plain_name("operator new[](unsigned long)"), "operator new[]");
}

}  // namespace
}  // namespace shardwright::profile
