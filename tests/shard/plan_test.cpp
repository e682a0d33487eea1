#include "shard/plan.h"

#include <gmock/gmock.h>

#include "shard/geometry.h"
#include "tests/support/dice.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;

constexpr std::int64_t kKiB = 1024;

/// Plans reads of float32 tensors from files that need not exist.
class Planner : public ::testing::Test {
 protected:
  EntryPtr stored(const Shape& shape, std::int64_t offset, Checksum checksum = {}) const {
    return make_entry(DType::float32, shape,
                      {Source{file, nullptr, checksum}, offset, row_major_strides(shape, 4)});
  }

  Tensor want(const EntryPtr& entry, const Box& box) {
    targets.push_back(Tensor::empty(box.shape));
    collect_pieces(*entry, "w", box, {targets.back().data(), row_major_strides(box.shape, 4)},
                   pieces);
    return targets.back();
  }

  std::vector<std::pair<std::int64_t, std::int64_t>> ranges(const PlanLimits& limits = {}) const {
    std::vector<std::pair<std::int64_t, std::int64_t>> found;
    for (const Read& read : make_plan(pieces, limits).reads)
      found.emplace_back(read.begin, read.end);
    return found;
  }

  std::shared_ptr<const SourceFile> file = std::make_shared<SourceFile>(SourceFile{"a"});
  std::vector<Tensor> targets;
  std::vector<Piece> pieces;
};

TEST_F(Planner, RowsAreReadStraightIntoTheTargetAndNothingElseIs) {
  want(stored({1000, 1024}, 64), {{250, 0}, {500, 1024}});
  const Plan plan = make_plan(pieces, {.read_size = 1024 * kKiB});
  EXPECT_EQ(plan.bytes_needed, 500 * 4096);
  EXPECT_EQ(plan.bytes_read(), plan.bytes_needed);
  ASSERT_EQ(plan.reads.size(), 2U);
  for (const Read& read : plan.reads) {
    EXPECT_TRUE(read.parts.size() == 1 && read.parts[0].is_verbatim());
  }
}

TEST_F(Planner, NearRangesAreMergedInFileOrderAndFarOnesAreNot) {
  for (const std::int64_t offset : {5000, 0, 1400, 2801}) want(stored({100}, offset), {{0}, {100}});
  EXPECT_THAT(ranges({.merge_gap = 1000}),
              ElementsAre(Pair(0, 1800), Pair(2801, 3201), Pair(5000, 5400)));
  EXPECT_THAT(ranges({.read_size = 4000, .merge_gap = 2000}),
              ElementsAre(Pair(0, 3201), Pair(5000, 5400)));
}

TEST_F(Planner, FilesAreNeverMerged) {
  want(stored({100}, 0), {{0}, {100}});
  file = std::make_shared<SourceFile>(SourceFile{"b"});
  want(stored({100}, 400), {{0}, {100}});
  EXPECT_THAT(ranges(), ElementsAre(Pair(0, 400), Pair(400, 800)));
}

TEST_F(Planner, ColumnsSkipWideGapsAndReadThroughNarrowOnes) {
  want(stored({3, 1000}, 0), {{0, 10}, {3, 5}});
  EXPECT_THAT(ranges({.merge_gap = 4000}), ElementsAre(Pair(40, 8060)));
  EXPECT_THAT(ranges({.merge_gap = 3000}),
              ElementsAre(Pair(40, 60), Pair(4040, 4060), Pair(8040, 8060)));
}

TEST_F(Planner, ReadsGrowToWholeChecksumBlocksButNotPastTheirRange) {
  const Checksum blocks{Checksum::Kind::blocks, 0, 100, 4100, 1024};
  want(stored({1000}, 100, blocks), {{300}, {10}});
  want(stored({1000}, 100, blocks), {{990}, {5}});
  EXPECT_THAT(ranges({.merge_gap = 0}), ElementsAre(Pair(1124, 2148), Pair(3172, 4100)));
}

TEST_F(Planner, AnEmptyBoxNeedsNoReadAndMemoryNeedsACopy) {
  want(stored({4, 4}, 0), {{4, 0}, {0, 4}});
  want(make_memory_entry(Tensor::zeros({4})), {{1}, {2}});
  const Plan plan = make_plan(pieces, {});
  EXPECT_TRUE(plan.reads.empty());
  EXPECT_EQ(plan.copies.size(), 1U);
  EXPECT_EQ(plan.bytes_needed, 0);
}

TEST_F(Planner, AHoleIsAnErrorThatNamesTheTensor) {
  const StoredView view{Source{file}, 0, {4}};
  const EntryPtr holed = make_chunked_entry(
      DType::float32, {8}, {{Box{{0}, {3}}, view}, {Box{{4}, {4}}, view}}, "index");
  EXPECT_THAT(error_of<FormatError>([&] {
                want(holed, {{0}, {8}});
              }),
              AllOf(HasSubstr("cannot read tensor"), HasSubstr("index")));
}

// Adds to each element of the target its place in the file, counted in elements from 1.
void note_places(const ReadPart& part, std::size_t depth, std::int64_t offset, std::byte* target) {
  if (depth == part.piece.axes.size()) {
    const bool is_fetched = part.begin <= offset && offset + 4 <= part.end;
    *reinterpret_cast<float*>(target) += is_fetched ? static_cast<float>(offset >> 2) + 1 : -1e9F;
    return;
  }
  const Axis& axis = part.piece.axes[depth];
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    note_places(part, depth + 1, offset + i * axis.source_stride, target + i * axis.target_stride);
  }
}

TEST_F(Planner, AnyPlanFetchesEachElementOnceFromItsPlaceWithinItsLimits) {
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(seed);
    const Shape shape{dice.between(1, 12), dice.between(1, 12), dice.between(1, 90)};
    Strides strides(3);
    std::int64_t size = 4;
    for (int i = 0, d = dice.between(0, 2); i < 3; ++i, d = (d + 2) % 3) {
      strides[d] = dice.one_in(10) ? 0 : size;
      size *= shape[d] + dice.between(0, 1);
    }
    const std::int64_t begin = 4L * dice.between(0, 100);
    using Kind = Checksum::Kind;
    const Kind kind = dice.one_of({Kind::none, Kind::whole, Kind::blocks});
    const Checksum checksum{kind, 0, begin, begin + size, kind == Kind::blocks ? 256 : 0};
    Box box = Box::whole(shape);
    for (std::size_t d = 0; d < 3; ++d) {
      if (dice.one_in(2)) continue;
      box.offset[d] = dice.between(0, static_cast<int>(shape[d]) - 1);
      box.shape[d] = dice.between(1, static_cast<int>(shape[d] - box.offset[d]));
    }
    pieces.clear();
    const StoredView view{Source{file, nullptr, checksum}, begin, strides};
    const std::span<float> found =
        want(make_entry(DType::float32, shape, view), box).values<float>();
    std::ranges::fill(found, 0);

    const PlanLimits limits{dice.one_of({1024, 4096, 65536}), dice.one_of({0, 100, 65536})};
    for (const Read& read : make_plan(pieces, limits).reads) {
      // Under a whole sum, a row is read with the gap after it.
      ASSERT_LE(read.end - read.begin,
                limits.read_size + (kind == Kind::whole ? limits.merge_gap : 0));
      ASSERT_TRUE(begin <= read.begin && read.end <= begin + size);
      for (const ReadPart& part : read.parts) {
        ASSERT_TRUE(read.begin <= part.begin && part.end <= read.end);
        note_places(part, 0, part.piece.offset, part.piece.target);
      }
    }
    std::vector<float> expected;
    for (std::int64_t i = 0; i < numel(box.shape); ++i) {
      const Shape at{i / box.shape[2] / box.shape[1], i / box.shape[2] % box.shape[1],
                     i % box.shape[2]};
      const std::int64_t place = begin + dot(box.offset, strides) + dot(at, strides);
      expected.push_back(static_cast<float>(place >> 2) + 1);
    }
    ASSERT_TRUE(std::ranges::equal(found, expected));
  }
}

}  // namespace
}  // namespace shardwright::test
