// What loads can do with slow storage and with files that only some ranks see, the jobs that stream
// can do too.
#include <gmock/gmock.h>

#include <condition_variable>
#include <filesystem>
#include <fstream>

#include <shardwright/shardwright.h>
#include <shardwright/testing.h>

#include "runtime/jobs/convert/convert.h"
#include "runtime/jobs/diff/diff.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/verify/verify.h"
#include "tests/ranks/states.h"
#include "tests/support/scratch.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TestState matrices(TestState state, const Holding& holding, std::uint64_t seed_of_head = 2) {
  state.add({"embedding", {1501, 512}, DType::float32, 1}, holding);
  state.add({"head", {1000, 531}, DType::bfloat16, seed_of_head}, holding);
  state.add({"small", {7, 5}, DType::float32, 3}, holding);
  return state;
}

std::string data_file_of(const std::string& folder, int writer) {
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    const std::string name = file.path().filename();
    if (name.starts_with("shard-") && std::stoi(name.substr(6)) == writer) return file.path();
  }
  return {};
}

/// A native checkpoint of which each rank sees only the data file that the next one wrote.
class StreamsFromLocalDisks : public ::testing::Test {
 protected:
  StreamsFromLocalDisks() {
    save(matrices(TestState::filled(), cut(0)).dict, source, saving());
    files.hides = [this, own = data_file_of(source, (rank() + 1) % ranks())](auto& path) {
      return path.starts_with(source + "/shard-") && path != own;
    };
  }

  const std::string source = shared_path();
  WatchedFiles files;
};

TEST_F(StreamsFromLocalDisks, ConvertWritesEveryByte) {
  for (const char* format : {"hdf5", "torch", "safetensors"}) {
    for (const std::int64_t memory : {std::int64_t{1} << 20, kDefaultMemory}) {
      const std::string out = shared_path();
      ConvertOptions options{.output = saving(format)};
      options.output.memory = memory;
      EXPECT_EQ(convert_checkpoint(files, source, out, options).bytes_unverified, 0);
      TestState target = matrices(TestState::blank(), cut(1));
      load(target.dict, out, loading());
      EXPECT_EQ(target.faults(), "") << format << " in " << memory;
    }
  }
}

TEST_F(StreamsFromLocalDisks, DiffFindsOnlyWhatDiffers) {
  const std::string other = shared_path();
  save(matrices(TestState::filled(), cut(1), 9).dict, other, saving("safetensors"));
  const DiffReport report = diff_sides({source}, {other}, {Group::world()}, files);
  EXPECT_THAT(report.differences, ElementsAre(::testing::Field(&Difference::name, "head")));
  EXPECT_EQ(report.tensors, 3);
}

TEST_F(StreamsFromLocalDisks, VerifyFindsAFlippedBit) {
  const VerifyReport sound = verify_checkpoint(files, source, {Group::world()});
  EXPECT_THAT(sound.problems, IsEmpty());
  EXPECT_EQ(sound.bytes_unverified, 0);
  const std::string damaged = data_file_of(source, 1);
  if (rank() == 0) {
    std::fstream file(damaged, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(300'000).get();
    file.seekp(300'000).put(static_cast<char>(byte ^ 1));
  }
  Group::world().barrier();
  EXPECT_THAT(verify_checkpoint(files, source, {Group::world()}).problems,
              ElementsAre(HasSubstr(damaged + ": corrupt")));
}

TEST_F(StreamsFromLocalDisks, AFileThatNoRankSeesFailsEveryJob) {
  const std::string lost = data_file_of(source, 1);
  files.hides = [&, hides = files.hides](auto& path) { return path == lost || hides(path); };
  const std::string out = shared_path();
  EXPECT_THAT(error_of([&] { convert_checkpoint(files, source, out, {saving()}); }),
              HasSubstr(lost));
  EXPECT_EQ(sum_over_ranks(rank() == 0 && std::filesystem::exists(out) ? 1 : 0), 0);
  EXPECT_THAT(error_of([&] { diff_sides({source}, {source}, {Group::world()}, files); }),
              HasSubstr(lost));
  EXPECT_THAT(verify_checkpoint(files, source, {Group::world()}).problems,
              ::testing::Contains(HasSubstr(lost)));
}

TEST_F(StreamsFromLocalDisks, AReadErrorOnOneRankEndsTheJobOnAll) {
  files.on_access = [&](const WatchedFiles::Access& access) {
    if (is_last_rank() && access.fetches() && files.bytes_fetched > 400'000)
      throw IoError("bad sector");
  };
  ConvertOptions options{.output = saving()};
  options.output.memory = 1 << 20;
  const std::string out = shared_path();
  EXPECT_THAT(error_of([&] { convert_checkpoint(files, source, out, options); }),
              HasSubstr("bad sector"));
  files.bytes_fetched = 0;
  EXPECT_THAT(verify_checkpoint(files, source, {Group::world(), 1 << 20}).problems,
              ::testing::Contains(HasSubstr("bad sector")));
}

TEST(Streams, ShareTheReadsOfRanksThatWriteColumns) {
  const std::string source = shared_path();
  const std::int64_t size =
      save(matrices(TestState::filled(), cut(0)).dict, source, saving("safetensors")).bytes_written;
  const auto fetched_by = [&](ReadMode mode) {
    WatchedFiles files;
    files.maps = false;
    const std::string out = shared_path();
    convert_checkpoint(files, source, out,
                       {.output = saving(),
                        .policy = Policy::parse("shard: [{match: '*', dim: 1}]"),
                        .read = mode});
    TestState target = matrices(TestState::blank(), cut(0));
    load(target.dict, out, loading());
    EXPECT_EQ(target.faults(), "");
    return sum_over_ranks(files.bytes_fetched);
  };
  EXPECT_GT(fetched_by(ReadMode::direct), size * 3 / 2);
  EXPECT_LT(fetched_by(ReadMode::shared), size * 5 / 4);
}

/// Storage that holds back reads of payload until several are waiting, or one has waited for long.
class AwaitedReads {
 public:
  AwaitedReads() {
    files.maps = false;
    files.on_access = [this](const WatchedFiles::Access& access) {
      if (access.action != "read" || access.size < 100'000) return;
      std::unique_lock lock(mutex_);
      has_overlapped = has_overlapped || ++waiting_ >= 3;
      changed_.notify_all();
      changed_.wait_for(lock, std::chrono::milliseconds(300), [&] { return has_overlapped; });
      --waiting_;
    };
  }

  WatchedFiles files;
  bool has_overlapped = false;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int waiting_ = 0;
};

TEST(Streams, KeepRequestsInFlightOnSlowStorageWithOneThread) {
  const std::string source = shared_path();
  const Pattern large{"large", {5120, 1024}};
  save(TestState::filled().add(large, cut(0)).dict, source, saving("safetensors"));
  const std::string out = shared_path();
  if (rank() != 0) return;
  AwaitedReads converting, verifying, comparing, filling;
  convert_checkpoint(converting.files, source, out, {SaveOptions{.sync = false, .threads = 1}});
  EXPECT_TRUE(converting.has_overlapped);
  EXPECT_THAT(verify_checkpoint(verifying.files, out, {.threads = 1}).problems, IsEmpty());
  EXPECT_TRUE(verifying.has_overlapped);
  EXPECT_THAT(diff_sides({source}, {out}, {.threads = 1}, comparing.files).differences, IsEmpty());
  EXPECT_TRUE(comparing.has_overlapped);
  TestState target = TestState::blank().add(large, whole());
  load_target(filling.files, {&target.dict}, source, {.threads = 1});
  EXPECT_EQ(target.faults(), "");
  EXPECT_TRUE(filling.has_overlapped);
}

TEST(LiveDiff, HeedsTolerancesUnderAnySharding) {
  const auto state = [](float value, const Sharding& sharding) {
    const Tensor all = Tensor::zeros({6, 8}, DType::float32);
    all.values<float>()[47] = value;
    const auto tensor =
        ShardedTensor::empty({6, 8}, DType::float32, sharding, rank(), test_device());
    for (const LocalShard& shard : tensor.local_shards())
      shard.tensor.copy_from(all.slice(shard.box));
    return Dict{{"w", tensor}};
  };
  const Dict first = state(1, cut(0).sharding.value());
  const Dict second = state(1.25F, cut(1).sharding.value());
  const std::string path = shared_path();
  save(second, path, saving());
  const DiffOptions loose{.group = Group::world(), .atol = 0.25};
  const DiffOptions strict{.group = Group::world(), .rtol = 0.1};
  EXPECT_THAT(diff(first, second, loose).differences, IsEmpty());
  EXPECT_THAT(diff(first, path, loose).differences, IsEmpty());
  for (const DiffReport& report : {diff(first, second, strict), diff(first, path, strict)}) {
    EXPECT_THAT(report.differences, ElementsAre(::testing::AllOf(
                                        ::testing::Field(&Difference::largest, 0.25),
                                        ::testing::Field(&Difference::position, Shape{5, 7}))));
  }
}

}  // namespace
}  // namespace shardwright::test
