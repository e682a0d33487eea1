#include <gmock/gmock.h>

#include <shardwright/shardwright.h>

#include "tests/ranks/states.h"

namespace shardwright::test {
namespace {

Tensor counter_at(std::int64_t number) {
  const Tensor tensor = Tensor::zeros({1}, DType::int64);
  tensor.values<std::int64_t>()[0] = number;
  return tensor;
}

TEST(PerRankAlongAMesh, AValueGoesToWhicheverRanksHaveItsPosition) {
  const int positions = std::min(ranks(), 2);
  const int before = rank() % positions;
  const int now = (ranks() - 1 - rank()) % positions;
  const std::string path = shared_path();
  save({{"data", PerRank(List{10 + before, counter_at(before)}, {before, positions})}}, path,
       saving());
  const Tensor counter = counter_at(-1);
  Dict target{{"data", PerRank(List{0, counter}, {now, positions})}};
  load(target, path, loading());
  EXPECT_EQ(target.at("data").as<PerRank>().value(), Value(List{10 + now, counter}));
  EXPECT_EQ(counter.values<std::int64_t>()[0], now);

  Dict more{{"data", PerRank(List{0, counter}, {0, positions + 1})}};
  EXPECT_THROW(load(more, path, loading()), MismatchError);
  EXPECT_THROW(PerRank(0, {2, 2}), UsageError);
}

TEST(PerRankAlongAMesh, AHookGetsAllSavedValuesAndItsResultIsPutInPlace) {
  const std::string path = shared_path();
  save({{"seen", PerRank(Dict{{"count", counter_at(rank() + 1)}})}}, path, saving());
  const auto add_up = [](const List& saved, int position, int positions) {
    std::int64_t sum = 0;
    for (const Value& one : saved)
      sum += one.as<Dict>().at("count").as<Tensor>().values<std::int64_t>()[0];
    return Dict{{"count", counter_at(sum)}, {"place", Tuple{position, positions}}};
  };
  const Tensor count = counter_at(0);
  Dict target{{"seen", PerRank(Dict{{"count", count}}, {rank(), ranks() + 1, add_up})}};
  const LoadReport report = load(target, path, loading());
  EXPECT_EQ(count.values<std::int64_t>()[0], ranks() * (ranks() + 1) / 2);
  EXPECT_EQ(target.at("seen").as<PerRank>().value(),
            Value(Dict{{"count", count}, {"place", Tuple{rank(), ranks() + 1}}}));
  EXPECT_THAT(report.warnings, ::testing::Contains(::testing::HasSubstr("redistributed")));
}

}  // namespace
}  // namespace shardwright::test
