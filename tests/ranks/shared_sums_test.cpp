// Ranks that take parts of a tensor with one checksum verify it together.
#include <gmock/gmock.h>

#include <fstream>

#include <shardwright/shardwright.h>

#include "tests/ranks/states.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

class SharedSums : public ::testing::Test {
 protected:
  static constexpr std::int64_t kRows = 300;
  // Odd, so that the ranks' columns differ in width.
  static constexpr std::int64_t kColumns = 1203;

  SharedSums() {
    if (rank() == 0) save({{"w", tensor_of(pattern)}}, path, {.format = "torch", .sync = false});
    Group::world().barrier();
  }

  /// Collective. Twice undoes it.
  void flip(std::int64_t row, std::int64_t column) {
    if (rank() == 0) {
      const std::size_t first = start_of_payload();
      std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
      const auto at = static_cast<std::streamoff>(first + 4 * (row * kColumns + column));
      const int byte = file.seekg(at).get();
      file.seekp(at).put(static_cast<char>(byte ^ 1));
    }
    Group::world().barrier();
  }
  std::size_t start_of_payload() {
    if (start == 0) start = read_file(path).find(bytes_in(tensor_of(pattern)).substr(0, 64));
    return start;
  }

  // Small reads, so that a rank has several sums to join.
  LoadOptions options() const {
    return {
        .group = Group::world(), .policy = Policy::parse("unexpected: ignore"), .memory = 1 << 20};
  }

  /// The ranks take turns at these stretches of rows.
  static Holding rows(const std::vector<std::pair<std::int64_t, std::int64_t>>& stretches) {
    std::vector<RankBox> shards;
    for (const auto& [begin, end] : stretches) {
      const int holder = static_cast<int>(shards.size()) % ranks();
      shards.push_back({holder, {{begin, 0}, {end - begin, kColumns}}});
    }
    return {Sharding(shards)};
  }

  void expect_verified(const Holding& holding) {
    TestState state = TestState::blank().add(pattern, holding);
    EXPECT_EQ(load(state.dict, path, options()).ranks.at(rank()).bytes_unverified, 0);
    EXPECT_EQ(state.faults(), "");
    for (const auto& [row, column] : {std::pair<std::int64_t, std::int64_t>(0, 0),
                                      {kRows / 2, kColumns / 2},
                                      {kRows - 1, kColumns - 1}}) {
      flip(row, column);
      EXPECT_THAT(
          error_of<FormatError>([&] { load(state.dict, path, options()); }),
          ::testing::AllOf(::testing::HasSubstr("checksum"), ::testing::HasSubstr("\"w\"")));
      flip(row, column);
    }
  }

  const Pattern pattern{"w", {kRows, kColumns}};
  const std::string path = shared_path("w.pt");
  std::size_t start = 0;
};

TEST_F(SharedSums, WhereTheRanksTakeAllColumns) { expect_verified(cut(1)); }

TEST_F(SharedSums, WhereSomeColumnsAreNobodys) {
  for (const int absent : {0, ranks() - 1}) {
    Holding holding = cut(1);
    holding.absent_from = {absent};
    expect_verified(holding);
  }
}

TEST_F(SharedSums, WhereColumnsRepeatAndOverlap) {
  std::vector<RankBox> shards;
  for (int r = 0; r < ranks(); ++r) shards.push_back({r, {{0, 500 * (r % 2)}, {kRows, 703}}});
  expect_verified({Sharding(shards)});
}

TEST_F(SharedSums, WhereRanksTakeRowsToo) {
  std::vector<RankBox> shards;
  for (int i = 0; i < 4; ++i)
    shards.push_back({i % ranks(), {{150 * (i / 2), 600 * (i % 2)}, {150, 600 + 3 * (i % 2)}}});
  expect_verified({Sharding(shards)});
}

TEST_F(SharedSums, ThroughACastIntoTransposedMemory) {
  expect_verified({cut(1).sharding, Memory::transposed, DType::float64});
}

TEST_F(SharedSums, WhereRowsOverlap) { expect_verified(rows({{0, 151}, {149, kRows}})); }

TEST_F(SharedSums, WhereAFewRowsAreNobodys) { expect_verified(rows({{1, 140}, {160, kRows - 3}})); }

TEST_F(SharedSums, ReadsNoMoreWhereMostRowsAreNobodys) {
  TestState state = TestState::blank().add(pattern, rows({{0, 50}, {60, 110}}));
  const RankCost cost = load(state.dict, path, options()).total;
  EXPECT_EQ(cost.bytes_read, 100 * kColumns * 4);
  EXPECT_EQ(cost.bytes_unverified, cost.bytes_read);
}

}  // namespace
}  // namespace shardwright::test
