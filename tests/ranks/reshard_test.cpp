#include <gmock/gmock.h>

#include <shardwright/reshard.h>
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
using ::testing::SizeIs;

ShardedTensor sharded_as(const Pattern& pattern, const Holding& holding) {
  return TestState::filled().add(pattern, holding).dict.at(pattern.name).as<ShardedTensor>();
}

void expect_shards(const ShardedTensor& found, const Pattern& pattern, const Sharding& sharding) {
  const ShardedTensor expected = sharded_as(pattern, {sharding});
  EXPECT_TRUE(found.sharding() == sharding);
  EXPECT_EQ(found.shape(), pattern.shape);
  EXPECT_EQ(found.dtype(), pattern.dtype);
  ASSERT_EQ(found.local_shards().size(), expected.local_shards().size());
  for (std::size_t i = 0; i < found.local_shards().size(); ++i) {
    const Tensor& shard = found.local_shards()[i].tensor;
    EXPECT_TRUE(shard.device() == test_device());
    EXPECT_TRUE(bytes_in(shard) == bytes_in(expected.local_shards()[i].tensor)) << "shard " << i;
  }
}

TEST(Reshard, AnyShardingToAnyOtherAndToAndFromWhole) {
  const Group world = Group::world();
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(2000 + seed);
    const Pattern pattern = random_pattern(dice, "w", seed % 10 == 0);
    const Sharding from = random_sharding(dice, pattern.shape);
    const Sharding to = random_sharding(dice, pattern.shape);
    const Memory memory = dice.one_of({Memory::dense, Memory::padded, Memory::transposed});
    const int root = dice.between(0, ranks() - 1);
    const ShardedTensor source = sharded_as(pattern, {from, memory});
    const Tensor all = tensor_of(pattern);

    expect_shards(reshard(source, to, world), pattern, to);
    const Tensor everywhere = gather(source, world);
    EXPECT_EQ(everywhere.shape(), pattern.shape);
    EXPECT_TRUE(bytes_in(everywhere) == bytes_in(all));
    const std::optional<Tensor> on_root = gather(source, world, root);
    EXPECT_EQ(on_root.has_value(), rank() == root);
    EXPECT_TRUE(!on_root || bytes_in(*on_root) == bytes_in(all));
    const Tensor offered = rank() == root ? all : tensor_of({"", {0}});
    expect_shards(scatter(offered, to, world, root), pattern, to);
  }
}

TEST(Reshard, RefusesWhatCannotBeRightOnEveryRank) {
  const Group world = Group::world();
  const ShardedTensor rows = sharded_as({"w", {8, 8}}, cut(0));
  const Sharding columns = *cut(1).sharding;
  EXPECT_THROW(gather(rows, world, ranks()), UsageError);
  EXPECT_THROW(scatter(tensor_of({"", {8, 8}}), columns, world, -1), UsageError);
  EXPECT_THROW(reshard(rows, *cut(rank() == 1 ? 2 : 1).sharding, world), UsageError);
  EXPECT_THROW(reshard(sharded_as({"w", {8, rank() == 1 ? 9 : 8}}, cut(0)), columns, world),
               MismatchError);
  EXPECT_THROW(gather(sharded_as({"w", {8}}, {Sharding({{0, {{0}, {7}}}})}), world), MismatchError);
  // Part of the tensor would go to a rank that is not there, and be lost.
  EXPECT_THROW(reshard(rows, Sharding(Mesh({2}, {0, ranks()}), {Shard{0}}), world), UsageError);
  expect_shards(reshard(rows, columns, world), {"w", {8, 8}}, columns);
}

TEST(CopyState, AnyShardingIntoAnyOther) {
  for (int seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(3000 + seed);
    // From the host to the device too, and back.
    RandomCase states(dice, seed % 4 == 1 ? Device() : test_device(),
                      seed % 4 == 2 ? Device() : test_device());
    LoadOptions options = loading();
    options.memory = dice.one_of({1 << 20, 32 << 20});
    copy_state(states.target.dict, states.source.dict, options);
    EXPECT_EQ(states.target.faults(), "");
    EXPECT_EQ(states.source.faults(), "");
  }
}

TEST(CopyState, GoesThroughPoliciesAndCarriesPlainAndPerRankValues) {
  Dict source = TestState::filled().add({"old.w", {9, 4}}, cut(0)).add({"junk", {2}}, whole()).dict;
  source["step"] = 7;
  source["position"] = PerRank(10 + rank());
  TestState target = TestState::blank().add({"new.w", {9, 4}}, cut(1));
  target.dict["step"] = 0;
  target.dict["position"] = PerRank(0);
  LoadOptions options = loading();
  EXPECT_THAT(error_of<MismatchError>([&] { copy_state(target.dict, source, options); }),
              AllOf(HasSubstr("new.w"), HasSubstr("old.w")));
  EXPECT_TRUE(target.is_blank());

  options.policy = Policy::parse("rules: [{rename: {from: 'old.*', to: 'new.*'}}, {drop: junk}]");
  EXPECT_THAT(copy_state(target.dict, source, options).through_rules, SizeIs(1));
  EXPECT_EQ(target.faults(), "");
  EXPECT_EQ(target.dict.at("step"), Value(7));
  EXPECT_EQ(target.dict.at("position").as<PerRank>().value(), Value(10 + rank()));
}

TEST(CopyState, FromAWrappedReplicaToAShardedUnwrappedModuleAndBack) {
  const Pattern weight{"weight", {11, 6}};
  const auto replica = std::make_shared<Module>();
  replica->register_parameter("weight", tensor_of(weight));
  DataParallel wrapped(replica, Group::world());
  const TestState shards = TestState::blank().add(weight, cut(1));
  Module bare;
  bare.register_sharded("weight", shards.dict.at("weight").as<ShardedTensor>());
  int hooks_run = 0;
  bare.register_load_post_hook([&](Module&, const IncompatibleKeys&) { ++hooks_run; });

  EXPECT_THAT(copy_state(bare, wrapped, loading()).through_wrappers, SizeIs(1));
  EXPECT_EQ(shards.faults(), "");
  EXPECT_EQ(hooks_run, 1);

  replica->tensor("weight").copy_from(tensor_of({"", weight.shape, weight.dtype, 9U + rank()}));
  copy_state(wrapped, bare, loading());
  EXPECT_EQ(bytes_in(replica->tensor("weight")), bytes_in(tensor_of(weight)));
}

TEST(CopyState, SourceAndTargetMayShareMemory) {
  LoadOptions options = loading();
  options.memory = 1 << 20;
  const Pattern first{"a", {1200, 1200}, DType::float32, 1};
  const Pattern second{"b", {1200, 1200}, DType::float32, 2};
  const ShardedTensor a = sharded_as(first, cut(0));
  const ShardedTensor b = sharded_as(second, cut(1));
  Dict swapped{{"a", b}, {"b", a}};
  copy_state(swapped, {{"a", a}, {"b", b}}, options);
  expect_shards(a, second, a.sharding());
  expect_shards(b, first, b.sharding());

  // The same buffer, which holds rows before and columns after.
  const Tensor buffer = Tensor::from_blob(a.local().data(), {1200, 1200 / ranks()}, DType::float32,
                                          {}, nullptr, test_device());
  const auto columns =
      ShardedTensor::from_local(a.shape(), a.dtype(), b.sharding(), rank(), {buffer});
  Dict in_place{{"a", columns}};
  copy_state(in_place, {{"a", a}}, options);
  expect_shards(columns, second, b.sharding());
}

TEST(CopyState, RefusesReplicasThatDifferAsASaveWould) {
  TestState target = TestState::blank().add({"w", {8}}, cut(0));
  const Dict source{{"w", tensor_of({"", {8}, DType::float32, 1U + rank()})}};
  EXPECT_THAT(error_of<MismatchError>([&] { copy_state(target.dict, source, loading()); }),
              HasSubstr("differ"));
  EXPECT_TRUE(target.is_blank());
}

TEST(DifferingReplicas, NamesParametersAndBuffersOnEveryRank) {
  const std::uint64_t seed = is_last_rank() ? 2 : 1;
  Module module;
  module.register_parameter("same", tensor_of({"", {5}}));
  module.register_sharded("sharded", sharded_as({"w", {20}}, cut(0)));
  EXPECT_THAT(differing_replicas(module, Group::world()), IsEmpty());
  module.register_parameter("drifted", tensor_of({"", {5}, DType::float32, seed}));
  module.register_buffer("mean", tensor_of({"", {5}, DType::float32, seed}));
  EXPECT_THAT(differing_replicas(module, Group::world()), ElementsAre("drifted", "mean"));
  EXPECT_THROW(differing_replicas(Dict{{"step", rank()}}, Group::world()), MismatchError);
}

}  // namespace
}  // namespace shardwright::test
