// Threads reach the parts of a merged weight in any order. These tests force the awkward orders.
#include "runtime/engine/local/shared_inputs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "runtime/engine/local/engine.h"
#include "runtime/engine/local/slot_share.h"
#include "shard/geometry.h"
#include "tests/support/scratch.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

constexpr std::int64_t kOutputs = 100;
constexpr std::int64_t kInputs = 3000;
constexpr std::int64_t kRank = 40;
constexpr std::int64_t kRightSize = kRank * kInputs * 4;

class SharedInputsTest : public ::testing::Test {
 protected:
  EntryPtr matrix(std::int64_t rows, std::int64_t columns) const {
    return make_entry(
        DType::float32, {rows, columns},
        {Source{std::make_shared<SourceFile>(SourceFile{path})}, 0, {columns * 4, 4}});
  }

  Computation update() const {
    return {LowRankUpdate{},
            {matrix(kRank, kInputs), matrix(kOutputs, kRank), matrix(kOutputs, kInputs)},
            {kOutputs, kInputs}};
  }

  std::shared_ptr<const SharedInput> get(const std::shared_ptr<const Computation>& computation,
                                         std::int64_t columns, std::int64_t limit) {
    return inputs.get(computation, {{0, 0}, {kRank, columns}}, limit,
                      [&](const SharedInput&) { ++fills; });
  }

  const Scratch scratch;
  const std::string path = scratch.write("zeros.bin", std::string(kOutputs* kInputs * 4, '\0'));
  const std::shared_ptr<const Computation> first = std::make_shared<Computation>(update());
  const std::shared_ptr<const Computation> second = std::make_shared<Computation>(update());
  SharedInputs inputs;
  int fills = 0;
};

TEST_F(SharedInputsTest, AStreamReadsTheRightHalfOnceWhicheverBatchComesFirst) {
  const EntryPtr entry = make_computed_entry(update(), DType::float32);
  const Slot whole{entry, Box::whole(entry->shape)};
  // Two rows are cut in the middle, and so their parts of the left half are needed twice.
  const std::array<std::int64_t, 4> cuts{0, 40 * kInputs + 1000, 80 * kInputs + 2000,
                                         kOutputs * kInputs};
  const std::int64_t expected = kRightSize + (kOutputs + 2) * kRank * 4 + whole.nbytes();
  std::array<std::size_t, 3> order{0, 1, 2};
  do {
    WatchedFiles files;
    Engine engine(files, {});
    engine.stream([&, done = std::size_t{0}](std::int64_t) mutable -> std::optional<Batch> {
      if (done == order.size()) return std::nullopt;
      const std::size_t i = order[done++];
      return Batch{SlotShare::Stretch{0, cuts[i], cuts[i + 1]}.of(whole), [](auto) {}};
    });
    EXPECT_EQ(engine.finish().bytes_read, expected) << order[0] << order[1] << order[2];
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(SharedInputsTest, AFewColumnsMakeWayForAll) {
  EXPECT_NE(get(first, 1000, kRightSize), nullptr);
  EXPECT_NE(get(first, kInputs, kRightSize), nullptr);
  EXPECT_NE(get(first, 1000, kRightSize), nullptr);
  EXPECT_EQ(fills, 2);
}

TEST_F(SharedInputsTest, AThreadThatLagsBehindFindsItsTensor) {
  for (const auto& computation : {first, second, first, second})
    EXPECT_NE(get(computation, kInputs, 2 * kRightSize), nullptr);
  EXPECT_EQ(fills, 2);
}

TEST_F(SharedInputsTest, WhatIsInUseCountsAgainstTheLimit) {
  std::shared_ptr<const SharedInput> held = get(first, kInputs, kRightSize);
  EXPECT_EQ(get(second, kInputs, kRightSize), nullptr);
  const std::weak_ptr<const SharedInput> idle = std::exchange(held, nullptr);
  EXPECT_NE(get(second, kInputs, kRightSize), nullptr);
  EXPECT_TRUE(idle.expired());
}

TEST_F(SharedInputsTest, WhatCanNeverFitPushesNothingOut) {
  EXPECT_NE(get(first, 1000, kRightSize / 2), nullptr);
  EXPECT_EQ(get(first, kInputs, kRightSize / 2), nullptr);
  EXPECT_NE(get(first, 1000, kRightSize / 2), nullptr);
  EXPECT_EQ(fills, 1);
}

TEST_F(SharedInputsTest, ALargeLimitDoesNotKeepEveryTensor) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 40;
  const std::weak_ptr<const SharedInput> oldest = get(first, 1, kLimit);
  for (int i = 0; i < 100; ++i) get(std::make_shared<Computation>(update()), 1, kLimit);
  EXPECT_TRUE(oldest.expired());
}

}  // namespace
}  // namespace shardwright::test
