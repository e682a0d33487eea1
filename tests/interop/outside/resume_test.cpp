#include <cstdlib>
#include <numeric>

#include <shardwright/shardwright.h>
#include <shardwright/testing.h>

namespace {

namespace sw = shardwright;

TEST(Resume, ByColumnsAfterSavingByRows) {
  const sw::Group world = sw::Group::world();
  const auto cut = [&](int dim) {
    const sw::Sharding sharding(sw::Mesh::line(world.size()), {sw::Shard{dim}});
    return sw::ShardedTensor::zeros({6, 6}, sw::DType::float32, sharding, world.rank());
  };
  const sw::ShardedTensor rows = cut(0);
  const std::span<float> values = rows.local().values<float>();
  std::iota(values.begin(), values.end(), 100.0F * static_cast<float>(world.rank()));
  const char* step = std::getenv("SAVED_STEP");
  ASSERT_NE(step, nullptr);
  const sw::Dict saved{{"w", rows}, {"step", step}};
  const std::string path = "checkpoint-" + std::to_string(world.size());
  sw::save(saved, path, {.group = world, .overwrite = true});

  sw::Dict resumed{{"w", cut(1)}, {"step", ""}};
  EXPECT_FALSE(sw::equals_checkpoint(resumed, path));
  EXPECT_FALSE(sw::states_equal(resumed, saved));
  sw::load(resumed, path, {.group = world});
  EXPECT_TRUE(sw::equals_checkpoint(resumed, path));
  EXPECT_TRUE(sw::states_equal(resumed, saved));
}

}  // namespace
