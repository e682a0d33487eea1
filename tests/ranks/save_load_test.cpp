#include <gmock/gmock.h>

#include <filesystem>

#include <shardwright/shardwright.h>
#include <shardwright/testing.h>

#include "tests/ranks/random_states.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

class SaveLoad : public ::testing::TestWithParam<const char*> {
 protected:
  SaveReport save_here(const Dict& state) const { return save(state, path, saving(GetParam())); }
  std::string refusal_of(const Dict& state) const {
    std::string message = error_of<MismatchError>([&] { save_here(state); });
    EXPECT_FALSE(std::filesystem::exists(path));
    return message;
  }

  const std::string path = shared_path();
};

INSTANTIATE_TEST_SUITE_P(, SaveLoad, ::testing::Values("hdf5", "safetensors"),
                         [](const auto& info) { return info.param; });

TEST_P(SaveLoad, AnyShardingLoadsIntoAnyOther) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(seed * 2 + (GetParam() == std::string("hdf5") ? 1 : 0));
    RandomCase states(dice);
    SaveOptions writing = saving(GetParam());
    writing.overwrite = true;
    writing.memory = dice.one_of({1 << 20, 3'000'000, 32 << 20});
    writing.threads = dice.between(0, 3);
    save(states.source.dict, path, writing);
    EXPECT_EQ(states.source.faults(), "");

    LoadOptions reading = loading();
    reading.memory = dice.one_of({1 << 20, 3'000'000, 32 << 20});
    reading.threads = dice.between(0, 3);
    reading.verify = !dice.one_in(4);
    for (const ReadMode mode : {ReadMode::direct, ReadMode::shared}) {
      reading.read = mode;
      states.target.wipe();
      load(states.target.dict, path, reading);
      EXPECT_EQ(states.target.faults(), "") << (mode == ReadMode::shared ? "shared" : "direct");
    }
  }
}

TEST_P(SaveLoad, OneProcessReadsWhatAllRanksSaved) {
  const Pattern weight{"w", {6, 5}};
  Dict state = TestState::filled().add(weight, cut(1)).dict;
  state["step"] = 12;
  EXPECT_EQ(save_here(state).bytes_written, 6 * 5 * 4);
  const Dict alone = read(path).as<Dict>();
  EXPECT_EQ(bytes_in(alone.at("w").as<Tensor>()), bytes_in(tensor_of(weight)));
  EXPECT_EQ(alone.at("step"), Value(12));
}

TEST_P(SaveLoad, ReplicasAreStoredOnce) {
  const Sharding replicated(Mesh::line(ranks()), {Replicate{}});
  const SaveReport report =
      save_here(TestState::filled().add({"a", {100}}, whole()).add({"b", {50}}, {replicated}).dict);
  EXPECT_EQ(report.bytes_written, 150 * 4);
}

TEST_P(SaveLoad, PerRankStateReturnsToItsOwnRank) {
  const Pattern own{"generator", {3 + rank()}, DType::uint8, 7U + rank()};
  save_here({{"generator", PerRank(tensor_of(own))}, {"position", PerRank(100 + rank())}});

  TestState blank = TestState::blank().add(own, whole());
  Dict target{{"generator", PerRank(blank.dict.at("generator"))}, {"position", PerRank(0)}};
  load(target, path, loading());
  EXPECT_EQ(blank.faults(), "");
  EXPECT_EQ(target.at("position").as<PerRank>().value(), Value(100 + rank()));
}

TEST_P(SaveLoad, PerRankStateNeedsKeepOnAnotherWorldSize) {
  save_here({{"position", PerRank(100 + rank())}, {"step", 5}});
  Dict target{{"position", PerRank(-1)}, {"step", 0}};
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, path); }),
              AllOf(HasSubstr("position"), HasSubstr("keep")));
  EXPECT_THAT(load(target, path, {.policy = Policy::parse("keep: [position]")}).kept,
              ElementsAre("position"));
  EXPECT_EQ(target.at("position").as<PerRank>().value(), Value(-1));
  EXPECT_EQ(target.at("step"), Value(5));
}

Pattern stage(int index, const std::string& name) {
  return {name, {4, 3}, DType::float32, 9U + index};
}
Pattern stage(int index) { return stage(index, "layers." + std::to_string(index) + ".weight"); }

TEST_P(SaveLoad, PipelineStagesSaveTheirUnionAndMayMove) {
  EXPECT_EQ(save_here(TestState::filled().add(stage(rank()), whole()).dict).tensors, ranks());
  TestState next = TestState::blank().add(stage((rank() + 1) % ranks()), whole());
  const LoadReport report = load(next.dict, path, loading());
  EXPECT_EQ(next.faults(), "");
  EXPECT_THAT(report.unexpected, IsEmpty());
}

TEST_P(SaveLoad, AStageThatNoRankWantsIsUnexpected) {
  save_here(TestState::filled().add(stage(rank()), whole()).dict);
  TestState target = TestState::blank().add(stage(std::max(rank(), 1)), whole());
  EXPECT_THAT(error_of<MismatchError>([&] { load(target.dict, path, loading()); }),
              HasSubstr("layers.0.weight"));
  EXPECT_TRUE(target.is_blank());
}

TEST_P(SaveLoad, EachRankMayHaveItsOwnPolicy) {
  save_here(TestState::filled().add(stage(rank()), whole()).dict);
  TestState local = TestState::blank().add(stage(rank(), "0.weight"), whole());
  LoadOptions options = loading();
  options.policy = Policy::parse("rules: [{rename: {from: 'layers." + std::to_string(rank()) +
                                 ".*', to: '0.*'}}]");
  load(local.dict, path, options);
  EXPECT_EQ(local.faults(), "");
}

TEST_P(SaveLoad, StagesWithLocalNamesAreRefused) {
  EXPECT_THAT(refusal_of(TestState::filled().add(stage(rank(), "0.weight"), whole()).dict),
              AllOf(HasSubstr("0.weight"), HasSubstr("pipeline stage")));
}

TEST_P(SaveLoad, OneBitOfDifferenceBetweenReplicasIsRefused) {
  const Tensor odd = tensor_of({"", {700, 1000}}, Device());
  if (is_last_rank()) odd.data()[odd.nbytes() - 4] ^= std::byte{1};
  EXPECT_THAT(refusal_of({{"even", tensor_of({"", {9}})}, {"odd", odd.to(test_device())}}),
              AllOf(HasSubstr("odd"), Not(HasSubstr("even"))));
}

TEST_P(SaveLoad, ReplicasInAShardingAreComparedToo) {
  const Pattern pattern{"w", {4, 4}, DType::float32, is_last_rank() ? 2U : 1U};
  const Box all = Box::whole(pattern.shape);
  for (const Sharding& sharding : {Sharding(Mesh({ranks(), 1}), {Replicate{}, Shard{0}}),
                                   Sharding({{0, all}, {ranks() - 1, all}})}) {
    EXPECT_THAT(refusal_of(TestState::filled().add(pattern, {sharding}).dict), HasSubstr("differ"));
  }
}

TEST_P(SaveLoad, RanksThatDisagreeOnAValueShapeOrDtypeAreRefused) {
  const bool odd = rank() == 1;
  EXPECT_THAT(refusal_of({{"step", odd ? 8 : 7}}), HasSubstr("7 on rank 0 but 8 on rank 1"));
  EXPECT_THAT(refusal_of({{"w", tensor_of({"", {odd ? 3 : 4}})}}), HasSubstr("[3] on rank 1"));
  EXPECT_THAT(refusal_of({{"w", tensor_of({"", {4}, odd ? DType::int32 : DType::float32})}}),
              HasSubstr("int32"));
}

TEST_P(SaveLoad, HolesAndOverlapsAreRefused) {
  const auto refusal_of_boxes = [&](Box first, Box second) {
    const Sharding sharding({{0, std::move(first)}, {1, std::move(second)}});
    return refusal_of(TestState::filled().add({"w", {8}}, {sharding}).dict);
  };
  EXPECT_THAT(refusal_of_boxes({{0}, {3}}, {{4}, {4}}), HasSubstr("of shape [8]"));
  EXPECT_THAT(refusal_of_boxes({{0}, {4}}, {{3}, {4}}), HasSubstr("of shape [8]"));
  const Sharding too_wide(Mesh::line(ranks() + 1), {Shard{0}});
  EXPECT_THAT(refusal_of(TestState::filled().add({"w", {60}}, {too_wide}).dict),
              HasSubstr("of shape [60]"));
}

TEST_P(SaveLoad, BuffersThatDifferTakeTheLowestRanksAndAreReported) {
  const auto mean_on = [](int rank) { return Pattern{"mean", {5}, DType::float32, 3U + rank}; };
  Module module;
  module.register_parameter("weight", tensor_of({"", {1000}}));
  module.register_buffer("mean", tensor_of(mean_on(rank())));
  const SaveReport report = save(module, path, saving(GetParam()));
  EXPECT_THAT(report.differing_buffers, ElementsAre("mean"));
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("mean")));
  load(module, path, loading());
  EXPECT_EQ(bytes_in(module.tensor("mean")), bytes_in(tensor_of(mean_on(0))));
}

TEST_P(SaveLoad, AMismatchOnOneRankLeavesEveryRankUntouched) {
  save_here(TestState::filled().add({"a", {8}}, cut(0)).add({"b", {8}}, whole()).dict);
  TestState target =
      TestState::blank().add({"a", {8}}, cut(0)).add({"b", {is_last_rank() ? 9 : 8}}, whole());
  EXPECT_THAT(error_of<MismatchError>([&] { load(target.dict, path, loading()); }),
              HasSubstr("[9]"));
  EXPECT_TRUE(target.is_blank());
}

TEST_P(SaveLoad, RanksShareAConversionToAnyNumberOfShards) {
  Dice dice(77);
  RandomCase states(dice);
  const std::string source = shared_path();
  save(states.source.dict, source, saving());
  const bool is_sharded = GetParam() == std::string("hdf5");
  convert(source, path, {.output = saving(GetParam()), .shards = is_sharded ? 5 : 0});
  load(states.target.dict, path, loading());
  EXPECT_EQ(states.target.faults(), "");
}

}  // namespace
}  // namespace shardwright::test
