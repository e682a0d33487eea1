#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include <shardwright/shardwright.h>
#include <shardwright/testing.h>

#include "runtime/jobs/load/load.h"
#include "tests/ranks/random_states.h"
#include "tests/support/scratch.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr ReadMode kModes[] = {ReadMode::direct, ReadMode::shared, ReadMode::automatic};

LoadOptions reading(ReadMode mode, std::int64_t memory = kDefaultMemory) {
  LoadOptions options = loading();
  options.read = mode;
  options.memory = memory;
  return options;
}

std::int64_t total(const LoadReport& report, std::int64_t RankCost::*field) {
  std::int64_t sum = 0;
  for (const RankCost& cost : report.ranks) sum += cost.*field;
  return sum;
}

/// Two large matrices and many small ones, 10 MB in all.
TestState model(TestState state, const Holding& holding) {
  state.add({"embedding", {1501, 1024}, DType::float32, 1}, holding);
  state.add({"head", {1000, 1531}, DType::bfloat16, 2}, holding);
  for (std::uint64_t i = 0; i < 50; ++i) {
    state.add({"small" + std::to_string(i), {64, 64}, DType::float32, 3 + i}, holding);
  }
  return state;
}

/// The rank that wrote a data file of a native checkpoint, or -1 for any other path.
int writer_of(const std::string& path) {
  const std::string name = std::filesystem::path(path).filename();
  return name.starts_with("shard-") ? std::stoi(name.substr(6)) : -1;
}

class SharedRead : public ::testing::TestWithParam<const char*> {
 protected:
  const std::string path = shared_path();
  const std::int64_t size =
      save(model(TestState::filled(), cut(0)).dict, path, saving(GetParam())).bytes_written;
  const bool has_checksums = GetParam() == std::string("hdf5");
};

INSTANTIATE_TEST_SUITE_P(, SharedRead, ::testing::Values("hdf5", "safetensors"),
                         [](const auto& info) { return info.param; });

TEST_P(SharedRead, ReplicasAndColumnsReadEachByteOnceBetweenThem) {
  for (const Holding& holding : {whole(), cut(1)}) {
    for (const std::int64_t memory : {std::int64_t{1} << 20, kDefaultMemory}) {
      SCOPED_TRACE((holding.sharding ? "columns in " : "replicas in ") + std::to_string(memory));
      TestState target = model(TestState::blank(), holding);
      WatchedFiles files;
      const LoadReport report =
          load_target(files, {&target.dict}, path, reading(ReadMode::shared, memory));
      EXPECT_EQ(target.faults(), "");
      const std::int64_t fetched = sum_over_ranks(files.bytes_fetched);
      EXPECT_LE(fetched, size * 105 / 100);
      EXPECT_GE(total(report, &RankCost::bytes_read), size);
      EXPECT_LE(total(report, &RankCost::bytes_read), fetched);
      EXPECT_EQ(total(report, &RankCost::bytes_unverified) == 0, has_checksums);
      // Ranks take turns by stripes, and only the small budget's are much smaller than a share.
      if (memory < size) {
        EXPECT_LE(files.bytes_fetched, size * 5 / 4 / ranks());
      }
    }
  }
}

TEST_P(SharedRead, DirectReplicasEachReadEverything) {
  TestState target = model(TestState::blank(), whole());
  const LoadReport report = load(target.dict, path, reading(ReadMode::direct));
  EXPECT_EQ(target.faults(), "");
  EXPECT_GE(total(report, &RankCost::bytes_read), size * ranks());
}

TEST_P(SharedRead, RanksMayHaveDifferentBudgets) {
  TestState target = model(TestState::blank(), cut(1));
  load(target.dict, path, reading(ReadMode::shared, rank() == 1 ? 1 << 20 : 64 << 20));
  EXPECT_EQ(target.faults(), "");
}

TEST_P(SharedRead, AReadErrorInMidExchangeStopsAllRanksAndLeavesTheGroupUsable) {
  TestState target = model(TestState::blank(), whole());
  const LoadOptions options = reading(ReadMode::shared, 1 << 20);
  for (int culprit = 0; culprit < ranks(); ++culprit) {
    for (const std::int64_t after : {size / ranks() / 10, size / ranks() / 2}) {
      WatchedFiles files;
      files.on_access = [&](const WatchedFiles::Access& access) {
        if (rank() == culprit && access.fetches() && files.bytes_fetched > after) {
          throw IoError("bad sector");
        }
      };
      EXPECT_THAT(error_of<IoError>([&] { load_target(files, {&target.dict}, path, options); }),
                  AllOf(HasSubstr("rank " + std::to_string(culprit) + ": bad sector"),
                        HasSubstr("partly overwritten")));
      EXPECT_LT(sum_over_ranks(files.bytes_fetched), size) << "the others went on to the end";
    }
  }
  target = model(TestState::blank(), cut(1));
  load(target.dict, path, options);
  EXPECT_EQ(target.faults(), "");
}

TEST(SharedReadOfNative, AFlippedBitReachesEveryRankWhoeverReadsIt) {
  const std::string path = shared_path();
  save(model(TestState::filled(), cut(0)).dict, path, saving());
  std::string damaged;
  for (const auto& file : std::filesystem::directory_iterator(path)) {
    if (writer_of(file.path()) == 1) damaged = file.path();
  }
  if (rank() == 0) {
    std::fstream file(damaged, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(500'000).get();
    file.seekp(500'000).put(static_cast<char>(byte ^ 1));
  }
  Group::world().barrier();
  for (const ReadMode mode : kModes) {
    TestState target = model(TestState::blank(), cut(1));
    EXPECT_THAT(error_of<FormatError>([&] { load(target.dict, path, reading(mode)); }),
                HasSubstr(damaged + ": corrupt"));
  }
}

TEST(NodeLocalDisks, AnyShardingLoadsThoughEachFileIsOnOneRankOnly) {
  for (int seed = 0; seed < 18; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(1000 + seed);
    RandomCase states(dice);
    const std::string path = shared_path();
    save(states.source.dict, path, saving());

    // Some ranks may have no file at all, and then no folder either.
    const int spread = dice.between(1, ranks());
    const int shift = dice.between(0, ranks() - 1);
    const int index_holder = dice.one_in(3) ? rank() : shift;
    const auto holder_of = [&](int writer) { return (writer % spread + shift) % ranks(); };
    const bool has_data = (rank() - shift + ranks()) % ranks() < spread;
    const bool everyone_has_index = sum_over_ranks(index_holder == rank() ? 1 : 0) == ranks();
    WatchedFiles files;
    files.hides = [&](const std::string& file) {
      if (writer_of(file) >= 0) return holder_of(writer_of(file)) != rank();
      if (file.ends_with("index.h5")) return index_holder != rank();
      return file.starts_with(path) && !has_data && !everyone_has_index;
    };
    load_target(files, {&states.target.dict}, path,
                reading(kModes[seed % 3], dice.one_of({1 << 20, 32 << 20})));
    EXPECT_EQ(states.target.faults(), "");
  }
}

TEST(NodeLocalDisks, ASingleFileOnOneRankReachesAll) {
  const std::string path = shared_path();
  save(model(TestState::filled(), cut(0)).dict, path, saving("safetensors"));
  WatchedFiles files;
  files.hides = [&](const std::string& file) { return file == path && !is_last_rank(); };
  TestState target = model(TestState::blank(), cut(1));
  const LoadReport report = load_target(files, {&target.dict}, path, loading());
  EXPECT_EQ(target.faults(), "");
  EXPECT_EQ(report.ranks[0].bytes_read, 0);
}

TEST(NodeLocalDisks, AFileThatNoRankSeesIsNamedBeforeTheTargetChanges) {
  const std::string path = shared_path();
  save(model(TestState::filled(), cut(0)).dict, path, saving());
  WatchedFiles files;
  files.hides = [](const std::string& file) {
    return writer_of(file) == 1 || (writer_of(file) >= 0 && writer_of(file) != rank());
  };
  for (const ReadMode mode : kModes) {
    TestState target = model(TestState::blank(), cut(0));
    EXPECT_THAT(error_of([&] { load_target(files, {&target.dict}, path, reading(mode)); }),
                HasSubstr("shard-00001"));
    EXPECT_TRUE(target.is_blank());
  }
}

}  // namespace
}  // namespace shardwright::test
