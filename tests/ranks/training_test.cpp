#include <gmock/gmock.h>

#include <shardwright/shardwright.h>

#include "tests/ranks/states.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using ::testing::HasSubstr;

constexpr int kLayers = 4;

Pattern part_of_layer(int layer, int part) {
  return {"", {5, 3}, DType::float32, static_cast<std::uint64_t>(10 * layer + part + 1)};
}

std::string weight_of(int layer) { return "layers." + std::to_string(layer) + ".weight"; }

// This rank's layers and their Adam state, among `stages` pipeline stages. Later ranks have none.
Dict stage_of(int stages, bool is_trained, double rate = 0.5) {
  Dict model;
  Dict moments;
  List names;
  for (int layer = 0; layer < kLayers; ++layer) {
    if (layer * stages / kLayers != rank()) continue;
    names.emplace_back(weight_of(layer));
    model[weight_of(layer)] = tensor_of(part_of_layer(is_trained ? layer : 9, 0));
    if (!is_trained) continue;
    moments[weight_of(layer)] = Dict{{"step", 7 + layer},
                                     {"exp_avg", tensor_of(part_of_layer(layer, 1))},
                                     {"exp_avg_sq", tensor_of(part_of_layer(layer, 2))}};
  }
  if (names.empty()) return {};
  return {{"model", model},
          {"optimizer", Dict{{"state", moments},
                             {"param_groups", List{Dict{{"lr", rate}, {"params", names}}}}}}};
}

TEST(Training, PipelineStagesResumeAsFewerWithTheirAdamState) {
  Checkpointer run(shared_path(), {.group = Group::world()});
  run.async_save(1, stage_of(ranks(), true, 0.75));
  EXPECT_TRUE(run.async_save(2, stage_of(ranks(), true)).wait().reused_plan);

  const int stages = ranks() / 2;
  Dict state = stage_of(stages, false, 0.1);
  EXPECT_EQ(run.resume(state).step, 2);
  if (rank() >= stages) return;
  const Dict expected = stage_of(stages, true);
  const Dict& optimizer = state.at("optimizer").as<Dict>();
  EXPECT_EQ(optimizer.at("param_groups"), expected.at("optimizer").as<Dict>().at("param_groups"));
  EXPECT_EQ(optimizer.at("state").as<Dict>().size(), kLayers / stages);
  for (int layer = rank() * kLayers / stages; layer < (rank() + 1) * kLayers / stages; ++layer) {
    const Dict& moments = optimizer.at("state").as<Dict>().at(weight_of(layer)).as<Dict>();
    EXPECT_EQ(moments.at("step"), Value(7 + layer));
    int part = 0;
    for (const Value& found : {state.at("model").as<Dict>().at(weight_of(layer)),
                               moments.at("exp_avg"), moments.at("exp_avg_sq")}) {
      EXPECT_EQ(bytes_in(found.as<Tensor>()), bytes_in(tensor_of(part_of_layer(layer, part++))));
      EXPECT_EQ(found.as<Tensor>().device(), test_device());
    }
  }
}

TEST(Training, AnAsynchronousSaveHoldsTheValuesOfItsMomentAndEachReplicaOnce) {
  const auto fill = [](TestState state) {
    state.add({"rows", {37, 50}}, cut(0))
        .add({"columns", {9, 40}}, {cut(1).sharding, Memory::transposed});
    for (const char* name : {"a", "b", "c", "d"}) state.add({name, {1000}}, whole());
    return state;
  };
  for (const char* format : {"hdf5", "torch", "torch-sharded", "dcp"}) {
    const std::string path = shared_path();
    const TestState source = fill(TestState::filled());
    const PendingSave pending = async_save(source.dict, path, saving(format));
    source.wipe();
    Group::world().barrier();
    const SaveReport report = pending.wait();
    if (report.format == "hdf5") {
      EXPECT_EQ(report.bytes_written, 4 * (37 * 50 + 9 * 40 + 4000));
    }
    TestState target = fill(TestState::blank());
    load(target.dict, path, loading());
    EXPECT_EQ(target.faults(), "") << format;
  }
}

TEST(Training, AReusedPlanStillRefusesRanksThatDisagree) {
  Checkpointer run(shared_path(), {.group = Group::world()});
  const auto state = [](int epoch, std::uint64_t seed) {
    return Dict{{"epoch", epoch},
                {"w", tensor_of({"", {4}, DType::float32, seed})},
                {"own", PerRank(rank() + epoch)}};
  };
  run.save(1, state(1, 1));
  EXPECT_THAT(error_of<MismatchError>([&] { run.async_save(2, state(rank(), 1)); }),
              HasSubstr("epoch"));
  EXPECT_THROW(run.async_save(2, state(2, rank())), MismatchError);
  EXPECT_THROW(run.save(2 + rank(), state(2, 1)), UsageError);
  EXPECT_TRUE(run.save(3, state(3, 1)).reused_plan);

  Dict resumed = state(0, 2);
  EXPECT_EQ(run.resume(resumed).step, 3);
  EXPECT_EQ(resumed.at("own").as<PerRank>().value(), Value(rank() + 3));
  EXPECT_EQ(run.steps(), (std::vector<std::int64_t>{1, 3}));
}

}  // namespace
}  // namespace shardwright::test
