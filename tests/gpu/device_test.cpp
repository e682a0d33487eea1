// The library on tensors in GPU memory. The suites of tests/ranks run on them too.
#include <shardwright/reshard.h>
#include <shardwright/shardwright.h>

#include "runtime/device/gpu.h"
#include "runtime/group/communicator.h"
#include "runtime/jobs/load/load.h"
#include "tests/bench/slow_files.h"
#include "tests/gpu/callers_nccl.h"
#include "tests/gpu/support.h"
#include "tests/ranks/random_states.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {

Device test_device() {
  static const Device device = cuda_device(Group::world());
  return device;
}

namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

// With 1 MiB to work in, this takes several rounds.
const Pattern kWeight{"w", {1500, 1001}};

LoadOptions sharing(const Group& group) {
  return {.group = group, .memory = 1 << 20, .read = ReadMode::shared};
}

std::string saved_weight() {
  std::string path = shared_path();
  save(TestState::filled().add(kWeight, cut(0)).dict, path, saving());
  return path;
}

LoadReport expect_a_whole_load(const std::string& path, const Group& group,
                               Device device = test_device()) {
  TestState target = TestState::blank(device).add(kWeight, cut(1));
  LoadReport report = load(target.dict, path, sharing(group));
  EXPECT_EQ(target.faults(), "");
  return report;
}

Tensor filled_with(float value, Device device) {
  const Tensor tensor = Tensor::empty({1001});
  std::ranges::fill(tensor.values<float>(), value);
  return tensor.to(device);
}

void expect_collectives_to_work(const Group& group, Device device) {
  const Tensor tensor = filled_with(static_cast<float>(rank() + 1), device);
  group.all_reduce(tensor);
  EXPECT_TRUE(same_bytes(tensor, filled_with(ranks() * (ranks() + 1) / 2.0F, {})));
  const Tensor other = filled_with(static_cast<float>(rank()), device);
  group.broadcast(other, 1);
  EXPECT_TRUE(same_bytes(other, filled_with(1, {})));
  const Tensor gradient = filled_with(rank() == 0 ? 4.0F * ranks() : 0, device);
  DataParallel(std::make_shared<Module>(), group).average_gradients({{"g", gradient}});
  EXPECT_TRUE(same_bytes(gradient, filled_with(4, {})));
}

TEST(DeviceTensors, CopyBetweenAnyDevicesAndLayouts) {
  const Tensor original = noise({1200, 1003}, DType::float32, 1);
  for (const Device from : {Device(), test_device(), cuda_device(0)}) {
    for (const Device to : {Device(), test_device()}) {
      const Tensor target = Tensor::zeros({1005, 1300}, DType::float32, to);
      const Tensor view = target.slice({{1, 50}, {1003, 1200}}).transpose(0, 1);
      view.copy_from(original.to(from));
      EXPECT_TRUE(same_bytes(view, original)) << to_string(from) << " to " << to_string(to);
      EXPECT_TRUE(same_bytes(target.slice({{0, 0}, {1005, 50}}), Tensor::zeros({1005, 50})));
    }
  }
  EXPECT_EQ(Tensor::zeros({0, 3}).to(test_device()).clone().to({}).shape(), (Shape{0, 3}));
  EXPECT_THAT(error_of<UsageError>([] { cuda_device(99); }), HasSubstr("there is no GPU 99"));
}

TEST(DeviceTensors, AnyStateMovesBetweenHostsAndGpusInEveryWay) {
  Dice dice(5);
  const Device gpu = test_device();
  // On every rank, on none, and on all but one.
  const std::array<Device, 3> devices{gpu, Device(), rank() == 1 ? Device() : gpu};
  for (int trial = 0; trial < 27; ++trial) {
    SCOPED_TRACE("trial " + std::to_string(trial));
    RandomCase one(dice, devices[trial % 3], devices[trial / 3 % 3]);
    LoadOptions options = sharing(Group::world());
    if (trial < 9) {
      copy_state(one.target.dict, one.source.dict, options);
    } else {
      const std::string path = shared_path();
      save(one.source.dict, path, saving(trial % 2 == 0 ? "hdf5" : "safetensors"));
      options.read = trial < 18 ? ReadMode::shared : ReadMode::direct;
      load(one.target.dict, path, options);
    }
    EXPECT_EQ(one.target.faults(), "");
    EXPECT_EQ(one.source.faults(), "");
  }
}

TEST(DeviceTensors, TheShardsOfOneRankMayLieOnDifferentDevices) {
  const Tensor all = noise({3 * ranks(), 500}, DType::float32, 1);
  std::vector<RankBox> boxes;
  for (int row = 0; row < 3 * ranks(); ++row) boxes.push_back({row / 3, Box{{row, 0}, {1, 500}}});
  const auto spread = [&](const Tensor& values, const std::array<Device, 3>& devices) {
    std::vector<Tensor> rows;
    for (int i = 0; i < 3; ++i)
      rows.push_back(values.slice(boxes[3 * rank() + i].box).to(devices[i]).clone());
    return ShardedTensor::from_local(all.shape(), all.dtype(), Sharding(boxes), rank(), rows);
  };
  const std::string path = shared_path();
  save({{"w", spread(all, {Device(), test_device(), cuda_device(0)})}}, path, saving());
  for (const ReadMode read : {ReadMode::direct, ReadMode::shared}) {
    Dict target{
        {"w", spread(Tensor::zeros(all.shape()), {Device(), cuda_device(0), test_device()})}};
    load(target, path, {.group = Group::world(), .read = read});
    for (const LocalShard& shard : target.at("w").as<ShardedTensor>().local_shards())
      EXPECT_TRUE(same_bytes(shard.tensor, all.slice(shard.box)));
  }
}

TEST(DeviceTensors, AChainOfCastsGivesTheHostsBits) {
  const std::string path = shared_path();
  save({{"w", noise({300, 301}, DType::float64, 1)}}, path, saving());
  for (const ReadMode read : {ReadMode::direct, ReadMode::shared}) {
    // The GPU makes the first cast, and the host the second.
    for (const std::string overflow : {"infinity", "saturate"}) {
      const Policy policy = Policy::parse(
          "rules: [{cast: {match: w, to: float8_e5m2, overflow: " + overflow + "}}]", "p.yaml");
      const auto loaded_on = [&](Device device) {
        Dict state{{"w", Tensor::empty({301, 300}, DType::bfloat16, device).transpose(0, 1)}};
        load(state, path, {.group = Group::world(), .policy = policy, .read = read});
        return state.at("w").as<Tensor>();
      };
      const Tensor on_host = loaded_on({});
      EXPECT_TRUE(same_bytes(loaded_on(test_device()), on_host)) << overflow;
    }
  }
}

TEST(DeviceTensors, ComputedTensorsGetTheHostsBits) {
  const std::string path = shared_path();
  save({{"w", noise({900, 1001}, DType::float8_e4m3fn, 1)},
        {"w_scale", filled_with(0.3F, {}).slice({{0}, {900}})}},
       path, saving());
  const Policy policy = Policy::parse("rules: [dequantize: {match: w, to: bfloat16, scheme: fp8}]");
  bench::SlowFiles slow(std::chrono::microseconds(0));
  for (const ReadMode read : {ReadMode::direct, ReadMode::shared}) {
    for (Store* files : {&posix_store(), static_cast<Store*>(&slow)}) {
      const auto loaded_on = [&](Device device) {
        Dict state{{"w", Tensor::empty({1001, 900}, DType::bfloat16, device).transpose(0, 1)}};
        load_target(*files, {&state}, path,
                    {.group = Group::world(), .policy = policy, .memory = 1 << 20, .read = read});
        return state.at("w").as<Tensor>();
      };
      const Tensor on_host = loaded_on({});
      EXPECT_TRUE(same_bytes(loaded_on(test_device()), on_host));
    }
  }
}

TEST(DeviceTensors, ACheckedCastMayOutgrowThePinnedBuffers) {
  const std::string path = shared_path();
  save({{"w", noise({600'000}, DType::int8, 1)}}, path, saving());
  const Policy policy =
      Policy::parse("rules: [{cast: {match: w, to: uint64, overflow: saturate}}]");
  const auto loaded_on = [&](Device device) {
    Dict state{{"w", Tensor::empty({600'000}, DType::uint64, device)}};
    load(state, path, {.group = Group::world(), .policy = policy, .memory = 1 << 20});
    return state.at("w").as<Tensor>();
  };
  const Tensor on_host = loaded_on({});
  EXPECT_TRUE(same_bytes(loaded_on(test_device()), on_host));
}

TEST(DeviceTensors, AValueThatOverflowsIsRefusedOnEveryRoute) {
  const Tensor values = Tensor::zeros({64, 64});
  values.values<float>().back() = 1e5F;
  const std::string path = shared_path();
  save({{"w", values}}, path, saving());
  const auto refusal = HasSubstr("tensor \"w\" has the value 100000, which float16 cannot hold");
  for (const Device to : {Device(), test_device()}) {
    Dict target{{"w", Tensor::zeros({64, 64}, DType::float16, to)}};
    for (const ReadMode read : {ReadMode::direct, ReadMode::shared}) {
      EXPECT_THAT(error_of<MismatchError>(
                      [&] { load(target, path, {.group = Group::world(), .read = read}); }),
                  refusal);
    }
    const Dict source{{"w", values.to(test_device())}};
    EXPECT_THAT(
        error_of<MismatchError>([&] { copy_state(target, source, sharing(Group::world())); }),
        refusal);
  }
}

TEST(DeviceTensors, ReshardGatherAndScatterStayOnTheGpu) {
  const Group world = Group::world();
  const Tensor expected = tensor_of(kWeight, {});
  const Tensor given = rank() == 1 ? expected.to(test_device()) : Tensor().to(test_device());
  const ShardedTensor columns =
      reshard(scatter(given, *cut(0).sharding, world, 1), *cut(1).sharding, world);
  EXPECT_EQ(columns.device(), test_device());
  EXPECT_TRUE(same_bytes(columns.local(), expected.slice(columns.local_shards()[0].box)));
  const Tensor all = gather(columns, world);
  EXPECT_EQ(all.device(), test_device());
  EXPECT_TRUE(same_bytes(all, expected));
  if (is_last_rank()) all.slice({{7, 7}, {1, 1}}).copy_from(Tensor::zeros({1, 1}));
  EXPECT_THAT(differing_replicas({{"all", all}, {"columns", columns}}, world), ElementsAre("all"));
}

TEST(ThroughNccl, GpuTensorsGoByNcclAndHostTensorsByMpi) {
  const std::string path = saved_weight();
  const LoadReport report = expect_a_whole_load(path, Group::world());
  EXPECT_THAT(report.transports, ElementsAre("nccl"));
  EXPECT_THAT(report.warnings, ElementsAre());

  const Pattern other{"other", {700, 900}, DType::int16};
  save(TestState::filled().add(kWeight, cut(0)).add(other, cut(0)).dict, path + "2", saving());
  const TestState on_gpu = TestState::blank().add(kWeight, whole());
  const TestState on_host = TestState::blank({}).add(other, cut(1));
  Dict both{{"w", on_gpu.dict.at("w")}, {"other", on_host.dict.at("other")}};
  EXPECT_THAT(load(both, path + "2", sharing(Group::world())).transports,
              UnorderedElementsAre("mpi", "nccl"));
  EXPECT_EQ(on_gpu.faults() + on_host.faults(), "");
}

TEST(ThroughNccl, CollectivesAndDataParallelUseIt) {
  const Group group = fresh_group();
  const std::int64_t before = is_emulated() ? count_of(Event::nccl_operation) : 0;
  expect_collectives_to_work(group, test_device());
  EXPECT_NE(group.communicator().device_transport(test_device()), nullptr);
  if (is_emulated()) {
    EXPECT_EQ(count_of(Event::nccl_operation) - before, 3);
  }
}

TEST(ThroughNccl, TakesTheCallersCommunicatorAndLeavesItUsable) {
  const std::string path = saved_weight();
  for (const bool is_blocking : {true, false}) {
    const CallersNccl nccl(test_device().index(), is_blocking);
    const std::int64_t starts = is_emulated() ? count_of(Event::nccl_start) : 0;
    for (int use = 0; use < 2; ++use) {
      const Group group = fresh_group();
      use_nccl(group, nccl.communicator, nccl.stream);
      EXPECT_EQ(cuda_device(group), test_device());
      EXPECT_THAT(expect_a_whole_load(path, group).transports, ElementsAre("nccl"));
      expect_collectives_to_work(group, test_device());
    }
    if (is_emulated()) {
      EXPECT_EQ(count_of(Event::nccl_start), starts);
    }
  }
}

// As PyTorch does, with a blocking communicator on the thread that has called us.
TEST(ThroughNccl, TheCallersOwnCollectiveWorksAfterOurs) {
  const std::string path = saved_weight();
  const CallersNccl nccl(test_device().index(), true);
  const Group group = fresh_group();
  EXPECT_THAT(expect_a_whole_load(path, group).transports, ElementsAre("nccl"));
  const Tensor sum = filled_with(1, test_device());
  EXPECT_EQ(ncclAllReduce(sum.data(), sum.data(), sum.numel(), ncclFloat32, ncclSum,
                          nccl.communicator, nccl.stream),
            ncclSuccess);
  EXPECT_TRUE(same_bytes(sum, filled_with(static_cast<float>(ranks()), {})));
}

TEST(ThroughNccl, TakesEveryDefaultStream) {
  const std::string path = saved_weight();
  const CallersNccl nccl(test_device().index(), true);
  for (CUstream_st* stream : {cudaStreamPerThread, cudaStreamLegacy, cudaStream_t{}}) {
    const Group group = fresh_group();
    use_nccl(group, nccl.communicator, stream);
    EXPECT_THAT(expect_a_whole_load(path, group).transports, ElementsAre("nccl"));
  }
}

TEST(ThroughNccl, AReadErrorInMidExchangeStopsEveryRankWithThatError) {
  const std::string path = saved_weight();
  for (int culprit = 0; culprit < ranks(); ++culprit) {
    TestState target = TestState::blank().add(kWeight, whole());
    WatchedFiles files;
    std::atomic<std::int64_t> fetched = 0;
    files.on_access = [&](const WatchedFiles::Access& access) {
      if (rank() == culprit && access.fetches() && (fetched += access.size) > 1'500'000) {
        throw IoError("bad sector");
      }
    };
    set_test_deadline(std::chrono::seconds(30));
    EXPECT_THAT(error_of<IoError>(
                    [&] { load_target(files, {&target.dict}, path, sharing(Group::world())); }),
                AllOf(HasSubstr("rank " + std::to_string(culprit) + ": bad sector"),
                      HasSubstr("partly overwritten")));
    EXPECT_FALSE(target.is_blank());
  }
  EXPECT_THAT(expect_a_whole_load(path, Group::world()).transports, ElementsAre("nccl"));
}

TEST(SharingAGpu, RanksFallBackToMpi) {
  if (std::getenv("NCCL_HOSTID") != nullptr) GTEST_SKIP() << "NCCL is told that the hosts differ";
  const Group group = fresh_group();
  const std::string path = shared_path();
  save(TestState::filled(cuda_device(0)).add(kWeight, cut(0)).dict, path, saving());
  const LoadReport report = expect_a_whole_load(path, group, cuda_device(0));
  EXPECT_THAT(report.transports, ElementsAre("mpi"));
  EXPECT_THAT(report.warnings, Contains(HasSubstr("ranks 0 and 1 share a GPU")));
  expect_collectives_to_work(group, cuda_device(0));
}

using GpuFailure = OnlyEmulated;

TEST_F(GpuFailure, AnAsynchronousNcclErrorReachesEveryRankAndNcclStartsAgain) {
  const std::string path = saved_weight();
  const Group group = fresh_group();
  {
    const InjectedFailure failure(ranks() - 1, Event::nccl_operation, 2);
    EXPECT_THAT(error_of([&] { expect_a_whole_load(path, group); }),
                AllOf(HasSubstr("an emulated link has failed"), HasSubstr("partly overwritten")));
  }
  EXPECT_THAT(expect_a_whole_load(path, group).transports, ElementsAre("nccl"));
}

TEST_F(GpuFailure, TheErrorSaysThatTheCallersCommunicatorIsAbortedOnEveryRank) {
  CallersNccl nccl(test_device().index(), true);
  const Group group = fresh_group();
  use_nccl(group, std::exchange(nccl.communicator, nullptr), nccl.stream);
  // On three ranks, rank 1 has no part in the transfer that fails.
  const Dict source{{"w", ShardedTensor::zeros({9}, DType::int8, {Mesh({1}, {0}), {Replicate{}}},
                                               rank(), test_device())}};
  Dict target{
      {"w", ShardedTensor::zeros({9}, DType::int8, {Mesh({1}, {ranks() - 1}), {Replicate{}}},
                                 rank(), test_device())}};
  {
    const InjectedFailure failure(ranks() - 1, Event::nccl_operation);
    EXPECT_THAT(error_of([&] { copy_state(target, source, {.group = group}); }),
                AllOf(HasSubstr("an emulated link has failed"),
                      HasSubstr("the caller's NCCL communicator has been aborted")));
  }
  EXPECT_EQ(group.communicator().adopted_transport(), nullptr);
  expect_collectives_to_work(group, test_device());
}

TEST_F(GpuFailure, IfNcclCannotStartTheBytesGoThroughTheHost) {
  const std::string path = saved_weight();
  // NCCL reads this once, and the emulation every time.
  for (const char* is_blocking : {"0", "1"}) {
    setenv("NCCL_COMM_BLOCKING", is_blocking, 1);
    const Group group = fresh_group();
    const InjectedFailure failure(1, Event::nccl_start);
    const LoadReport report = expect_a_whole_load(path, group);
    EXPECT_THAT(report.transports, ElementsAre("mpi"));
    EXPECT_THAT(report.warnings, Contains(HasSubstr("rank 1: NCCL failed")));
    // A start that has failed may have taken long, and is not tried again.
    const std::int64_t starts = count_of(Event::nccl_start);
    expect_collectives_to_work(group, test_device());
    EXPECT_EQ(count_of(Event::nccl_start), starts);
  }
  unsetenv("NCCL_COMM_BLOCKING");
}

TEST_F(GpuFailure, IfNcclNeverConnectsTheBytesGoThroughTheHost) {
  const std::string path = saved_weight();
  const Group group = fresh_group();
  group.set_timeout(std::chrono::seconds(3));
  const InjectedFailure failure(1, Event::nccl_stall);
  EXPECT_THAT(expect_a_whole_load(path, group).warnings, Contains(HasSubstr("did not connect")));
}

TEST_F(GpuFailure, WhenMemoryIsShortTheCallersCacheIsFreedOnce) {
  static int calls = 0;
  const Device gpu = test_device();
  Gpu::reclaim_memory_with([] { ++calls; });
  Tensor::empty({8}, DType::int8, gpu);
  EXPECT_EQ(calls, 0);
  {
    const InjectedFailure failure(rank(), Event::allocation);
    EXPECT_EQ(Tensor::empty({8}, DType::int8, gpu).numel(), 8);
    EXPECT_EQ(calls, 1);
  }
  EXPECT_THAT(error_of([&] { Tensor::empty({std::int64_t{1} << 40}, DType::int8, gpu); }),
              HasSubstr("out of memory"));
  EXPECT_EQ(calls, 2);
  Gpu::reclaim_memory_with(nullptr);
}

// Fails one event of a kind in `action` on the last rank, in turn at many places from both ends.
void expect_each_failure_to_reach_all(Event event, const char* words,
                                      const std::function<void()>& action) {
  action();
  const std::int64_t before = count_of(event);
  action();
  const std::int64_t events = sum_over_ranks(is_last_rank() ? count_of(event) - before : 0);
  ASSERT_GT(events, 0);
  for (std::int64_t step = 1, number = 0; number < events; number += step++) {
    for (const std::int64_t which : {number, events - 1 - number}) {
      const InjectedFailure failure(ranks() - 1, event, static_cast<int>(which));
      EXPECT_THAT(error_of(action), HasSubstr(words)) << "event " << which << " of " << events;
    }
  }
  action();
}

TEST_F(GpuFailure, NoFailedCopyKernelOrAllocationPassesInSilence) {
  const Pattern weight{"w", {600, 701}};
  const TestState source = TestState::filled().add(weight, {cut(0).sharding, Memory::transposed});
  TestState target = TestState::blank().add(weight, {cut(1).sharding, Memory::padded});
  const std::string path = shared_path();
  SaveOptions again = saving();
  again.overwrite = true;
  const auto save_and_load = [&] {
    save(source.dict, path, again);
    load(target.dict, path, sharing(Group::world()));
    load(target.dict, path, loading());
    copy_state(target.dict, source.dict, loading());
  };
  expect_each_failure_to_reach_all(Event::copy, "ECC", save_and_load);
  expect_each_failure_to_reach_all(Event::kernel, "ECC", save_and_load);
  expect_each_failure_to_reach_all(Event::allocation, "out of memory", save_and_load);
  EXPECT_EQ(target.faults(), "");
}

TEST(SharingAGpu, AFailedCopyWhileAveragingReachesEveryRank) {
  if (!is_emulated()) GTEST_SKIP() << "needs the emulation";
  const Tensor gradient = filled_with(1, cuda_device(0));
  const DataParallel through_mpi(std::make_shared<Module>(), fresh_group());
  expect_each_failure_to_reach_all(Event::copy, "ECC", [&] {
    through_mpi.average_gradients({{"g", gradient}});
  });
}

TEST_F(GpuFailure, RunningOutOfMemoryWhileReshardingReachesEveryRank) {
  const ShardedTensor rows =
      ShardedTensor::zeros({64, 64}, DType::int8, *cut(0).sharding, rank(), test_device());
  const Tensor all = Tensor::zeros({64, 64}, DType::int8, test_device());
  expect_each_failure_to_reach_all(Event::allocation, "out of memory", [&] {
    reshard(rows, *cut(1).sharding, Group::world());
    gather(rows, Group::world());
    scatter(all, rows.sharding(), Group::world());
  });
}

// These two end the job, so only test_programs.py runs them.

TEST(EndsTheJob, DISABLED_ATransferThatNeverEnds) {
  const Group group = fresh_group();
  expect_collectives_to_work(group, test_device());
  group.set_timeout(std::chrono::milliseconds(500));
  const InjectedFailure failure(1, Event::nccl_silence);
  group.all_reduce(filled_with(1, test_device()));
}

TEST(EndsTheJob, DISABLED_ACommunicatorThatCannotBeAborted) {
  const CallersNccl nccl(test_device().index(), true);
  const Group group = fresh_group();
  use_nccl(group, nccl.communicator, nccl.stream);
  const Tensor tensor = filled_with(1, test_device());
  Communicator& communicator = group.communicator();
  Transport& transport = *communicator.device_transport(test_device());
  const Transfer from_rank_one{1, {tensor.data(), 4}};
  communicator.together("testing", [&] {
    if (rank() == 1) throw Error("rank 1 stays away");
    communicator.transfer("testing", transport, [&] {
      return transport.exchange({}, {&from_rank_one, 1});
    });
  });
}

}  // namespace
}  // namespace shardwright::test
