#include <gmock/gmock.h>

#include <shardwright/shardwright.h>
#include <shardwright/testing.h>

#include "tests/ranks/random_states.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

/// Whether each assertion that `other` is `state` fails, with a message that matches.
void expect_difference(const Dict& state, const Dict& other,
                       const ::testing::Matcher<std::string>& message) {
  const std::string path = shared_path();
  save(state, path, saving());
  for (const auto& result :
       {states_equal(state, other), states_equal(other, state), equals_checkpoint(other, path)}) {
    EXPECT_FALSE(result);
    EXPECT_THAT(result.message(), message);
  }
}

TEST(Assertions, HoldUnderAnyShardings) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(4000 + seed);
    TestState first = TestState::filled();
    TestState second = TestState::filled(seed % 2 == 0 ? test_device() : Device());
    for (int i = 0; i < 8; ++i) {
      const Pattern pattern = random_pattern(dice, "t" + std::to_string(i), i == 0);
      first.add(pattern, {random_sharding(dice, pattern.shape)});
      second.add(pattern,
                 i == 1 ? whole() : Holding{random_sharding(dice, pattern.shape), Memory::padded});
    }
    first.dict["step"] = second.dict["step"] = 3;
    first.dict["own"] = second.dict["own"] = PerRank(rank());
    EXPECT_TRUE(states_equal(first.dict, second.dict));
    const std::string path = shared_path();
    save(first.dict, path, saving(seed < 4 ? "hdf5" : "safetensors"));
    EXPECT_TRUE(equals_checkpoint(second.dict, path));
  }
}

TEST(Assertions, FindOneBitOnOneRank) {
  const Pattern same{"same", {12, 12}};
  const Pattern odd{"odd", {12, 12}};
  const Dict state = TestState::filled().add(same, cut(0)).add(odd, cut(0)).dict;
  for (const Holding& holding : {cut(1), whole()}) {
    const Dict other = TestState::filled(Device()).add(same, holding).add(odd, holding).dict;
    const Value& value = other.at("odd");
    const Tensor local = holding.sharding ? value.as<ShardedTensor>().local() : value.as<Tensor>();
    if (is_last_rank()) local.data()[local.nbytes() - 4] ^= std::byte{1};
    expect_difference(state, other, AllOf(HasSubstr("odd"), Not(HasSubstr("\"same\""))));
  }
}

TEST(Assertions, FindNamesShapesDtypesAndPlainValues) {
  const auto zeros = [](Shape shape, DType dtype = DType::float32) {
    return Tensor::zeros(std::move(shape), dtype, test_device());
  };
  const Dict state{{"weight", zeros({2, 3})}, {"step", 1}, {"own", PerRank(rank())}};
  const auto with = [&](const char* name, Value value) {
    Dict other = state;
    other[name] = std::move(value);
    return other;
  };
  expect_difference(state, with("extra", zeros({1})), HasSubstr("extra"));
  expect_difference(state, with("weight", zeros({3, 2})), HasSubstr("weight"));
  expect_difference(state, with("weight", zeros({2, 3}, DType::int32)), HasSubstr("weight"));
  expect_difference(state, with("step", 2), HasSubstr("step"));
  expect_difference(state, with("step", is_last_rank() ? 2 : 1), HasSubstr("step"));
  expect_difference(state, with("own", PerRank(0)), HasSubstr("own"));
}

TEST(Assertions, ApplyAPolicyToTheCheckpoint) {
  const std::string path = shared_path();
  save(TestState::filled().add({"old", {9}}, cut(0)).dict, path, saving());
  const Dict state = TestState::filled().add({"new", {9}}, whole()).dict;
  EXPECT_FALSE(equals_checkpoint(state, path));
  const Policy policy = Policy::parse("rules: [{rename: {from: old, to: new}}]");
  EXPECT_TRUE(equals_checkpoint(state, path, Group::world(), policy));
}

}  // namespace
}  // namespace shardwright::test
