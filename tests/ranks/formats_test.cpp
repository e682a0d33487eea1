#include <gmock/gmock.h>

#include <filesystem>

#include <shardwright/shardwright.h>

#include "tests/ranks/random_states.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

class ForeignFormat : public ::testing::TestWithParam<int> {
 protected:
  static constexpr std::array kNames{"torch", "torch-legacy", "torch-sharded", "dcp", "hf", "h5"};

  SaveOptions writing() const {
    SaveOptions options = saving(kNames[GetParam()]);
    options.max_shard_size = 1000;
    options.memory = 1 << 20;
    return options;
  }
};

INSTANTIATE_TEST_SUITE_P(, ForeignFormat, ::testing::Range(0, 6));

TEST_P(ForeignFormat, AnyShardingIsSavedAndConverted) {
  for (int seed = 0; seed < 3; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(1000 + 10 * GetParam() + seed);
    RandomCase states(dice);
    const std::string saved = shared_path();
    const std::string converted = shared_path();
    save(states.source.dict, saved, writing());
    convert(saved, converted, {.output = writing(), .shards = 5});
    load(states.target.dict, converted, loading());
    EXPECT_EQ(states.target.faults(), "");
    EXPECT_THAT(verify(saved, {Group::world()}).problems, ::testing::IsEmpty());
  }
}

TEST_P(ForeignFormat, PerRankStateReturns) {
  const std::string path = shared_path();
  const Pattern own{"generator", {3 + rank()}, DType::uint8, 7U + rank()};
  save({{"generator", PerRank(tensor_of(own))}, {"at", PerRank(100 + rank())}}, path, writing());
  TestState blank = TestState::blank().add(own, whole());
  Dict target{{"generator", PerRank(blank.dict.at("generator"))}, {"at", PerRank(0)}};
  load(target, path, loading());
  EXPECT_EQ(blank.faults(), "");
  EXPECT_EQ(target.at("at").as<PerRank>().value(), Value(100 + rank()));
}

TEST(TorchWriterOnDevice, WritesViewsOfOneStorageOnce) {
  const std::string path = shared_path() + std::to_string(rank());
  const Tensor base = tensor_of({"", {600, 500}});
  const Tensor view = base.slice({{7, 3}, {500, 100}}).transpose(0, 1);
  TorchWriter writer(path, {.sync = false});
  writer.add("view", view);
  writer.add("base", base);
  writer.finish();
  const Dict back = read(path).as<Dict>();
  EXPECT_EQ(bytes_in(back.at("view").as<Tensor>()), bytes_in(view));
  EXPECT_EQ(bytes_in(back.at("base").as<Tensor>()), bytes_in(base));
  EXPECT_LT(std::filesystem::file_size(path), base.nbytes() + 2000);
}

}  // namespace
}  // namespace shardwright::test
