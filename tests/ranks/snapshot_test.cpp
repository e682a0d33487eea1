// An asynchronous save reuses much of the last one's plan. Nothing that it writes may be stale.
#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include <shardwright/shardwright.h>

#include "tests/ranks/states.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

// All that decides a state. The same on every rank.
struct Recipe {
  std::uint64_t seed = 1;
  std::int64_t rows = 12;
  int dim = 0;
  DType dtype = DType::float32;
  Memory memory = Memory::dense;
  std::string name = "weight";
  int lacking_rank = 0;
  bool is_tied = false;

  void change(std::mt19937& random) {
    ++seed;
    switch (random() % 12) {
      case 0:
        rows = 1 + static_cast<std::int64_t>(random() % 40);
        break;
      case 1:
        dim = 1 - dim;
        break;
      case 2:
        dtype = dtype == DType::float32 ? DType::float64 : DType::float32;
        break;
      case 3:
        memory = static_cast<Memory>(random() % 3);
        break;
      case 4:
        name += "s";
        break;
      case 5:
        lacking_rank = static_cast<int>(random() % ranks());
        break;
      case 6:
        is_tied = !is_tied;
        break;
      default:
        break;
    }
  }

  TestState fill(TestState state) const {
    const Pattern weight{name, {rows, 7}, dtype, seed};
    std::vector<int> all_but_last(ranks() - 1);
    std::iota(all_but_last.begin(), all_but_last.end(), 0);
    state.add(weight, {cut(dim).sharding, memory})
        .add({"replica", {5}, DType::float32, seed + 100}, {.absent_from = {lacking_rank}})
        .add({"last", {3, 4}, DType::float32, seed + 200}, {{}, memory, {}, all_but_last});
    if (is_tied) state.dict["head"] = state.dict.at(name);
    if (!is_tied) state.add({"head", {rows, 7}, dtype, seed + 300}, cut(dim));
    return state;
  }
};

TEST(Snapshots, HoldWhatTheStateIsNowWhateverHasChanged) {
  std::mt19937 random(15);
  Recipe recipe;
  int reused = 0;
  for (int step = 0; step < 48; ++step, recipe.change(random)) {
    const std::string path = shared_path();
    const TestState source = recipe.fill(TestState::filled());
    const Dict state{{"step", step}, {"model", source.dict}, {"own", PerRank(rank() + step)}};
    const PendingSave pending =
        async_save(state, path, saving(step % 4 == 3 ? "torch-sharded" : "hdf5"));
    source.wipe();
    const SaveReport report = pending.wait();
    reused += report.reused_plan ? 1 : 0;

    const TestState target = recipe.fill(TestState::blank());
    Dict loaded{{"step", None()}, {"model", target.dict}, {"own", PerRank(None())}};
    load(loaded, path, loading());
    EXPECT_EQ(target.faults(), "") << step;
    EXPECT_EQ(loaded.at("step"), Value(step));
    EXPECT_EQ(loaded.at("own").as<PerRank>().value(), Value(rank() + step));
  }
  EXPECT_GT(reused, 10);
}

TEST(Snapshots, NoticeAChangeOnOneRankAloneAndGoOnAfterARefusal) {
  const auto state_of = [](std::uint64_t seed, std::int64_t rows) {
    return TestState::filled().add({"weight", {rows, 3}, DType::float32, seed}, cut(0)).dict;
  };
  async_save(state_of(1, 8), shared_path(), saving("hdf5")).wait();
  const std::string path = shared_path();
  EXPECT_THROW(async_save(state_of(2, rank() == 1 ? 16 : 8), path, saving("hdf5")), MismatchError);
  async_save(state_of(3, 8), path, saving("hdf5")).wait();

  TestState target = TestState::blank().add({"weight", {8, 3}, DType::float32, 3}, cut(1));
  load(target.dict, path, loading());
  EXPECT_EQ(target.faults(), "");
}

}  // namespace
}  // namespace shardwright::test
