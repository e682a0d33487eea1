#include "shard/geometry.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

#include <shardwright/sharded_tensor.h>

#include "tests/support/scratch.h"

namespace shardwright {
namespace {

using test::error_of;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;

/// Small random geometry, the same on every run.
class RandomGeometry {
 public:
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(engine_() % limit); }

  Shape shape(std::int64_t dimensions, std::int64_t largest) {
    Shape sizes(dimensions);
    for (std::int64_t& size : sizes) size = 1 + below(largest);
    return sizes;
  }

  Box box_in(const Shape& shape) {
    Box box = Box::whole(shape);
    for (std::size_t d = 0; d < shape.size(); ++d) {
      box.offset[d] = below(shape[d]);
      box.shape[d] = 1 + below(shape[d] - box.offset[d]);
    }
    return box;
  }

  Sharding sharding(std::int64_t dimensions) {
    const Shape grid = shape(1 + below(3), 4);
    std::vector<int> ranks(numel(grid));
    std::iota(ranks.begin(), ranks.end(), 3);
    std::shuffle(ranks.begin(), ranks.end(), engine_);
    std::vector<Placement> placements(grid.size());
    for (Placement& placement : placements) {
      if (below(4) > 0) placement = Shard{static_cast<int>(below(2 * dimensions) - dimensions)};
    }
    return {Mesh(grid, ranks), placements};
  }

  /// Boxes that hold each element once, and form no grid.
  std::vector<Box> tiling(const Shape& shape) {
    std::vector<Box> boxes{Box::whole(shape)};
    for (std::int64_t cuts = below(12); cuts > 0; --cuts) {
      Box& first = boxes[below(std::ssize(boxes))];
      const std::int64_t d = below(std::ssize(shape));
      Box second = first;
      first.shape[d] = below(first.shape[d] + 1);
      second.offset[d] += first.shape[d];
      second.shape[d] -= first.shape[d];
      boxes.push_back(second);
    }
    std::shuffle(boxes.begin(), boxes.end(), engine_);
    return boxes;
  }

 private:
  std::mt19937_64 engine_{20};
};

/// The row-major positions in `shape` of the elements of each box in turn.
std::vector<std::int64_t> positions(const Shape& shape, const std::vector<Box>& boxes) {
  std::vector<std::int64_t> all;
  for (const Box& box : boxes) {
    for (std::int64_t n = 0; n < numel(box.shape); ++n) {
      std::int64_t position = 0;
      std::int64_t stride = 1;
      std::int64_t rest = n;
      for (std::size_t d = shape.size(); d-- > 0; rest /= box.shape[d], stride *= shape[d]) {
        position += (box.offset[d] + rest % box.shape[d]) * stride;
      }
      all.push_back(position);
    }
  }
  return all;
}

Shape chunk_sizes(std::int64_t size, int ranks) {
  const Sharding rows(Mesh::line(ranks), {Shard{0}});
  Shape sizes;
  std::int64_t end = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Box box = rows.boxes({size}, rank).at(0);
    EXPECT_EQ(box.offset[0], end);
    end += sizes.emplace_back(box.shape[0]);
  }
  return sizes;
}

// The sizes are those of torch.chunk, and the boxes those of DTensor.
TEST(Sharding, FollowsPyTorchsChunkRule) {
  EXPECT_THAT(chunk_sizes(8, 4), ElementsAre(2, 2, 2, 2));
  EXPECT_THAT(chunk_sizes(5, 4), ElementsAre(2, 2, 1, 0));
  EXPECT_THAT(chunk_sizes(6, 4), ElementsAre(2, 2, 2, 0));
  EXPECT_THAT(chunk_sizes(10, 3), ElementsAre(4, 4, 2));
  EXPECT_THAT(chunk_sizes(13, 6), ElementsAre(3, 3, 3, 3, 1, 0));
  EXPECT_THAT(chunk_sizes(1, 3), ElementsAre(1, 0, 0));
  EXPECT_THAT(chunk_sizes(0, 2), ElementsAre(0, 0));
  EXPECT_THAT(chunk_sizes(50257, 3), ElementsAre(16753, 16753, 16751));
  EXPECT_THAT(chunk_sizes(10'000'000'001, 2), ElementsAre(5'000'000'001, 5'000'000'000));
}

TEST(Sharding, AppliesPlacementsLeftToRight) {
  const Mesh mesh({2, 3});
  EXPECT_THAT(Sharding(mesh, {Shard{0}, Shard{1}}).boxes({5, 7}, 5),
              ElementsAre(Box{{3, 6}, {2, 1}}));
  EXPECT_THAT(Sharding(mesh, {Shard{-1}, Replicate{}}).boxes({5, 7}, 4),
              ElementsAre(Box{{0, 4}, {5, 3}}));
  // 7 rows become 4 and 3, and those 2, 2, 0 and 1, 1, 1: not the 2, 2, 2, 1, 0, 0 of one cut.
  const Sharding twice(mesh, {Shard{0}, Shard{0}});
  EXPECT_TRUE(twice.boxes({7}, 2).at(0).empty());
  EXPECT_THAT(twice.boxes({7}, 3), ElementsAre(Box{{4}, {1}}));
  EXPECT_THAT(twice.boxes({7}, 5), ElementsAre(Box{{6}, {1}}));
}

TEST(Sharding, PlacesRanksWhereTheMeshListsThem) {
  const Mesh mesh({2, 2}, {7, 1, 4, 2});
  EXPECT_THAT(mesh.coordinate(4), Optional(Shape{1, 0}));
  EXPECT_EQ(mesh.coordinate(0), std::nullopt);
  const Sharding blocks(mesh, {Shard{0}, Shard{1}});
  EXPECT_THAT(blocks.boxes({4, 4}, 1), ElementsAre(Box{{0, 2}, {2, 2}}));
  EXPECT_THAT(blocks.boxes({4, 4}, 0), IsEmpty());
}

TEST(Sharding, RefusesWhatCannotBeRight) {
  EXPECT_THROW(Mesh({2, 2}, {0, 1, 2}), UsageError);
  EXPECT_THROW(Mesh({2}, {1, 1}), UsageError);
  EXPECT_THROW(Mesh({2}, {0, -1}), UsageError);
  EXPECT_THROW(Mesh::line(0), UsageError);
  EXPECT_THROW(Mesh({1 << 20, 1 << 20}), UsageError);
  EXPECT_THROW(Sharding(Mesh({2, 2}), {Shard{0}}), UsageError);
  EXPECT_THAT(error_of([] {
                Sharding(Mesh::line(2), {Shard{2}}).boxes({4, 4}, 0);
              }),
              HasSubstr("dimension 2 of shape [4, 4]"));
  EXPECT_THAT(error_of([] {
                Sharding({{1, {{3}, {2}}}}).boxes({4}, 1);
              }),
              HasSubstr("[3:5] of rank 1"));
}

TEST(Sharding, HoldsEachElementOnceForEachReplica) {
  RandomGeometry random;
  for (int trial = 0; trial < 300; ++trial) {
    const Shape shape = random.shape(1 + random.below(3), 7);
    const Sharding sharding = random.sharding(std::ssize(shape));
    std::int64_t replicas = 1;
    for (std::size_t d = 0; d < sharding.placements().size(); ++d) {
      if (sharding.placements()[d] == Placement(Replicate{}))
        replicas *= sharding.mesh().shape()[d];
    }
    std::vector<std::int64_t> holders(numel(shape));
    for (const int rank : sharding.mesh().ranks()) {
      for (const std::int64_t at : positions(shape, sharding.boxes(shape, rank))) ++holders.at(at);
    }
    ASSERT_THAT(holders, testing::Each(replicas)) << "trial " << trial;
  }
}

TEST(Sharding, OverlappingAgreesWithAskingEveryRank) {
  RandomGeometry random;
  for (int trial = 0; trial < 500; ++trial) {
    const Shape shape = random.shape(1 + random.below(3), 7);
    const Sharding sharding = random.sharding(std::ssize(shape));
    const Box wanted = random.box_in(shape);
    const std::vector<std::int64_t> wanted_at = positions(shape, {wanted});
    std::vector<RankBox> all;
    std::vector<RankBox> expected;
    for (const int rank : sharding.mesh().ranks()) {
      all.push_back({rank, sharding.boxes(shape, rank).at(0)});
      const std::vector<std::int64_t> held = positions(shape, {all.back().box});
      if (std::find_first_of(held.begin(), held.end(), wanted_at.begin(), wanted_at.end()) !=
          held.end()) {
        expected.push_back(all.back());
      }
    }
    ASSERT_EQ(sharding.overlapping(shape, wanted), expected) << "trial " << trial;
    ASSERT_EQ(Sharding(all).overlapping(shape, wanted), expected) << "trial " << trial;
  }
}

TEST(ShardedTensor, HoldsItsRanksBoxesInOneBuffer) {
  const Sharding list({{1, {{0, 0}, {2, 3}}}, {0, {{2, 0}, {1, 3}}}, {1, {{3, 0}, {1, 3}}}});
  const auto tensor = ShardedTensor::zeros({4, 3}, DType::int16, list, 1);
  const std::vector<LocalShard>& shards = tensor.local_shards();
  ASSERT_EQ(shards.size(), 2U);
  EXPECT_EQ(shards[1].box, (Box{{3, 0}, {1, 3}}));
  EXPECT_EQ(shards[1].tensor.data(), shards[0].tensor.data() + 12);
  EXPECT_THROW(tensor.local(), UsageError);
  EXPECT_THAT(ShardedTensor::zeros({4, 3}, DType::int16, list, 2).local_shards(), IsEmpty());
  EXPECT_THAT(error_of([&] {
                ShardedTensor::from_local({4, 3}, DType::float32, list, 0, {Tensor::zeros({3})});
              }),
              HasSubstr("must be float32 [1, 3], not float32 [3]"));
}

TEST(Box, IntersectsOnlyWhereElementsAreShared) {
  EXPECT_THAT(intersect({{0, 2}, {4, 4}}, {{3, 0}, {5, 3}}), Optional(Box{{3, 2}, {1, 1}}));
  EXPECT_EQ(intersect({{0}, {4}}, {{4}, {4}}), std::nullopt);
  EXPECT_EQ(intersect({{0}, {4}}, {{2}, {0}}), std::nullopt);
  EXPECT_THAT(intersect({}, {}), Optional(Box{}));
  EXPECT_THROW(intersect({{0}, {4}}, {}), UsageError);
}

TEST(Box, SizesThatOverflowAreRefused) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  EXPECT_THAT(checked_nbytes({}, DType::float64), Optional(8));
  EXPECT_THAT(checked_nbytes({kHuge, 0}, DType::uint8), Optional(0));
  EXPECT_EQ(checked_nbytes({kHuge}, DType::float32), std::nullopt);
  EXPECT_EQ(checked_nbytes({0, kHuge, kHuge}, DType::uint8), std::nullopt);
  EXPECT_EQ(checked_nbytes({-1, -1}, DType::uint8), std::nullopt);
  EXPECT_EQ(checked_nbytes(Shape(65, 1), DType::uint8), std::nullopt);
  EXPECT_THROW(numel({kHuge, 2}), UsageError);
  EXPECT_FALSE(fits({{kHuge}, {kHuge}}, {kHuge + 1}));
}

TEST(Box, ARangeBecomesAFewBoxesInOrder) {
  RandomGeometry random;
  for (int trial = 0; trial < 1000; ++trial) {
    const Shape shape = random.shape(random.below(5), 6);
    const Box box = random.box_in(shape);
    const std::vector<std::int64_t> all = positions(shape, {box});
    const std::int64_t end = random.below(std::ssize(all) + 1);
    const std::int64_t begin = random.below(end + 1);
    const std::vector<Box> boxes = boxes_of_range(box, begin, end);
    ASSERT_EQ(positions(shape, boxes), std::vector(all.begin() + begin, all.begin() + end));
    ASSERT_LE(std::ssize(boxes), std::max<std::int64_t>(2 * std::ssize(shape) - 1, 1));
    for (const Box& part : boxes) ASSERT_FALSE(part.empty());
  }
}

TEST(Coverage, SaysWhereTheFaultIs) {
  const auto fault = [](const Shape& shape, const std::vector<Box>& boxes) {
    return find_coverage_fault(shape, boxes).value_or("none");
  };
  EXPECT_EQ(fault({4, 6}, {{{0, 0}, {2, 6}}, {{3, 0}, {1, 6}}}),
            "no shard holds elements [2:3, 0:6]");
  // The sizes add up, so counting elements would not find this one.
  EXPECT_EQ(fault({4}, {{{0}, {2}}, {{1}, {2}}}), "shards [0:2] and [1:3] overlap");
  EXPECT_THAT(fault({4}, {{{0}, {5}}}), HasSubstr("outside the shape [4]"));
  EXPECT_THAT(fault({4}, {{{0, 0}, {4, 1}}}), HasSubstr("outside the shape [4]"));
  EXPECT_THAT(fault({}, {}), HasSubstr("no shard"));
  EXPECT_EQ(fault({}, {Box{}}), "none");
  EXPECT_EQ(fault({0, 3}, {}), "none");
  EXPECT_EQ(fault({2}, {{{0}, {2}}, {{2}, {0}}}), "none");
}

TEST(Coverage, AgreesWithCountingEachElement) {
  RandomGeometry random;
  int faults = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const Shape shape = random.shape(1 + random.below(3), 6);
    std::vector<Box> boxes = random.tiling(shape);
    if (trial % 4 >= 2) boxes.pop_back();
    if (trial % 2 == 1) boxes.push_back(random.box_in(shape));
    std::vector<std::int64_t> held = positions(shape, boxes);
    std::sort(held.begin(), held.end());
    const bool exact = held == positions(shape, {Box::whole(shape)});
    ASSERT_EQ(!find_coverage_fault(shape, boxes), exact) << "trial " << trial;
    faults += exact ? 0 : 1;
  }
  EXPECT_THAT(faults, testing::AllOf(testing::Gt(200), testing::Lt(800)));
}

}  // namespace
}  // namespace shardwright
