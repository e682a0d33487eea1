// What goes wrong on one rank reaches all of them, with its cause, and leaves the group usable.
#include <gmock/gmock.h>

#include <filesystem>
#include <thread>

#include <shardwright/mpi.h>
#include <shardwright/shardwright.h>
#include <shardwright/testing.h>

#include "formats/store/forwarding_store.h"
#include "runtime/jobs/convert/convert.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/save/save.h"
#include "tests/ranks/states.h"
#include "tests/support/scratch.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

std::string on_rank(int rank) { return "rank " + std::to_string(rank) + ": "; }

std::vector<std::string> files_beside(const std::string& path) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(parent_directory(path))) {
    names.push_back(entry.path());
  }
  std::sort(names.begin(), names.end());
  return names;
}

class Failure : public ::testing::TestWithParam<const char*> {
 protected:
  Failure() { save(TestState::filled().add(weight, cut(0)).dict, path, saving(GetParam())); }

  void expect_a_whole_checkpoint() const {
    TestState target = TestState::blank().add(weight, cut(1));
    load(target.dict, path, loading());
    EXPECT_EQ(target.faults(), "");
  }

  const Pattern weight{"w", {600, 1000}};
  const std::string path = shared_path();
};

INSTANTIATE_TEST_SUITE_P(, Failure, ::testing::Values("hdf5", "safetensors"),
                         [](const auto& info) { return info.param; });

TEST_P(Failure, AReadErrorReachesEveryRank) {
  TestState target = TestState::blank().add(weight, cut(0));
  for (int culprit = 0; culprit < ranks(); ++culprit) {
    WatchedFiles files;
    files.on_access = [&](const WatchedFiles::Access& access) {
      if (rank() == culprit && access.fetches() && access.size > 100'000)
        throw IoError("bad sector");
    };
    EXPECT_THAT(
        error_of<IoError>([&] { load_target(files, {&target.dict}, path, loading()); }),
        AllOf(StartsWith(on_rank(culprit) + "bad sector"), HasSubstr("partly overwritten")));
  }
  expect_a_whole_checkpoint();
}

TEST_P(Failure, AFailedSaveLeavesTheOldCheckpointAndNothingElse) {
  const std::vector<std::string> before = files_beside(path);
  const Dict newer = TestState::filled().add({"w", weight.shape, weight.dtype, 2}, cut(0)).dict;
  SaveOptions options = saving(GetParam());
  options.overwrite = true;
  const int last = ranks() - 1;
  const std::pair<std::string, int> faults[] = {{"create", 0},   {"reopen", last}, {"write", 0},
                                                {"write", last}, {"finish", last}, {"rename", 0}};
  for (const auto& fault : faults) {
    SCOPED_TRACE(on_rank(fault.second) + fault.first);
    WatchedFiles files;
    files.on_access = [&](const WatchedFiles::Access& access) {
      if (rank() == fault.second && access.action == fault.first) throw IoError("disk full");
    };
    const auto state = [&] { return newer; };
    EXPECT_THAT(error_of<IoError>([&] {
                  save_now({files, state, path, options});
                }),
                HasSubstr("disk full"));
    Group::world().barrier();
    EXPECT_EQ(files_beside(path), before);
    expect_a_whole_checkpoint();
  }
}

TEST_P(Failure, AnExistingCheckpointIsRefusedOnEveryRank) {
  EXPECT_THAT(error_of<UsageError>([&] {
                save({{"step", 1}}, path, saving(GetParam()));
              }),
              HasSubstr("already exists"));
  expect_a_whole_checkpoint();
}

TEST_P(Failure, RanksThatSaveToDifferentPlacesOrFormatsAreRefused) {
  const Dict state = TestState::filled().add(weight, cut(0)).dict;
  const std::vector<std::string> before = files_beside(path);
  const std::string own_path = path + std::to_string(rank());
  EXPECT_THAT(error_of<UsageError>([&] { save(state, own_path, saving(GetParam())); }),
              AllOf(HasSubstr(path + "0"), HasSubstr(path + "1")));
  const SaveOptions own_format = saving(rank() == 1 ? "hdf5" : "safetensors");
  EXPECT_THAT(error_of<UsageError>([&] { save(state, path + "2", own_format); }),
              AllOf(HasSubstr("hdf5"), HasSubstr("safetensors")));
  EXPECT_EQ(files_beside(path), before);
}

TEST_P(Failure, WhatOneRanksHookThrowsReachesEveryRank) {
  const auto throw_on_last = [] {
    if (is_last_rank()) throw std::out_of_range("from a hook");
  };
  const auto cause = StartsWith(on_rank(ranks() - 1) + "from a hook");
  const TestState target = TestState::blank().add(weight, cut(0));
  Module module;
  module.register_sharded("w", target.dict.at("w").as<ShardedTensor>());

  const HookHandle before = module.register_load_pre_hook([&](LoadContext&) { throw_on_last(); });
  EXPECT_THAT(error_of([&] { load(module, path, loading()); }), cause);
  EXPECT_TRUE(target.is_blank());
  before.remove();

  module.register_load_post_hook([&](Module&, const IncompatibleKeys&) { throw_on_last(); });
  EXPECT_THAT(error_of([&] { load(module, path, loading()); }), cause);
  EXPECT_EQ(target.faults(), "");

  module.register_state_dict_hook(
      [&](Module&, Dict&, const std::string&, Dict&) { throw_on_last(); });
  EXPECT_THAT(error_of([&] { save(module, path + "2", saving(GetParam())); }), cause);
}

TEST_P(Failure, AHookMayCatchTheErrorOfACollectiveCallOfItsOwn) {
  const Group group = mpi_group(MPI_COMM_WORLD);
  group.set_timeout(std::chrono::seconds(10));
  const TestState target = TestState::blank().add(weight, cut(0));
  Module module;
  module.register_sharded("w", target.dict.at("w").as<ShardedTensor>());
  for (const std::string_view when : {"before", "after"}) {
    for (int culprit = 0; culprit < 2; ++culprit) {
      const HookHandle hook = module.register_load_pre_hook([&](LoadContext&) {
        if (rank() == culprit && when == "before") throw UsageError("from a hook");
        error_of<UsageError>([&] { group.all_reduce(Tensor::zeros({rank() + 1})); });
        if (rank() == culprit) throw UsageError("from a hook");
      });
      EXPECT_THAT(error_of<UsageError>([&] { load(module, path, {.group = group}); }),
                  StartsWith(on_rank(culprit) + "from a hook"))
          << when;
      hook.remove();
    }
  }
  load(module, path, {.group = group});
  EXPECT_EQ(target.faults(), "");
}

TEST_P(Failure, OneRanksBadOptionsReachEveryRank) {
  TestState target = TestState::blank().add(weight, cut(0));
  LoadOptions options = loading();
  if (rank() == 1) options.memory = 10;
  EXPECT_THAT(error_of<UsageError>([&] { load(target.dict, path, options); }),
              StartsWith(on_rank(1) + "the memory budget"));
  options = loading();
  if (rank() == 1) options.policy = Policy::parse("rules: [{drop: nothing}]", "mine.yaml");
  EXPECT_THAT(error_of<PolicyError>([&] { load(target.dict, path, options); }),
              StartsWith(on_rank(1) + "mine.yaml"));
  EXPECT_TRUE(target.is_blank());
}

TEST_P(Failure, RanksThatWouldConvertDifferentlyAreRefused) {
  const std::vector<std::string> before = files_beside(path);
  const auto refusal = [&](const ConvertOptions& of_last_rank) {
    const ConvertOptions usual{.output = saving(GetParam())};
    return error_of<UsageError>(
        [&] { convert(path, path + "2", is_last_rank() ? of_last_rank : usual); });
  };
  const auto cause = HasSubstr("ranks 0 and " + std::to_string(ranks() - 1) + " would write");
  EXPECT_THAT(refusal({.output = saving(GetParam()), .dtype = DType::bfloat16}), cause);
  EXPECT_THAT(refusal({.output = saving(GetParam()), .shards = 7}), cause);
  const Policy renaming = Policy::parse("rules: [{add_prefix: module.}]", "mine.yaml");
  EXPECT_THAT(refusal({.output = saving(GetParam()), .policy = renaming}), cause);
  EXPECT_EQ(files_beside(path), before);
}

TEST(Conversion, RefusesASourceThatDiffersBetweenRanks) {
  // As on two hosts, whose disks hold different files at one path.
  class Redirected final : public ForwardingStore {
   public:
    explicit Redirected(std::string actual)
        : ForwardingStore(posix_store()), actual_(std::move(actual)) {}
    std::unique_ptr<File> open(const std::string&) override {
      return ForwardingStore::open(actual_);
    }

   private:
    std::string actual_;
  };
  const std::string newer = shared_path();
  const std::string older = shared_path();
  save({{"w", tensor_of({"w", {600}})}}, newer, saving("safetensors"));
  save({{"w", tensor_of({"w", {500}})}}, older, saving("safetensors"));
  Redirected files(is_last_rank() ? older : newer);
  EXPECT_THAT(error_of<FormatError>([&] {
                convert_checkpoint(files, newer, newer + "2", {.output = saving("safetensors")});
              }),
              HasSubstr("see different files"));
}

TEST(DcpFiles, AreRefusedOnceTheirMetadataHasBeenReplaced) {
  // The next save's data files may have the same names, and nothing in them tells them apart.
  class Overtaken final : public ForwardingStore {
   public:
    explicit Overtaken(std::string next) : next_(std::move(next)) {}
    std::unique_ptr<File> open(const std::string& path) override {
      if (path.ends_with(".distcp")) is_replaced_ = true;
      return ForwardingStore::open(is_replaced_ ? next_ + path.substr(path.rfind('/')) : path);
    }

   private:
    std::string next_;
    std::atomic<bool> is_replaced_ = false;
  };
  const Pattern weight{"w", {600, 1000}};
  const std::array paths{shared_path(), shared_path()};
  for (const std::string& path : paths)
    save(TestState::filled().add(weight, cut(0)).dict, path, saving("dcp"));
  for (const ReadMode mode : {ReadMode::direct, ReadMode::shared}) {
    Overtaken files(paths[1]);
    TestState target = TestState::blank().add(weight, cut(1));
    LoadOptions options = loading();
    options.read = mode;
    EXPECT_THAT(error_of<IoError>([&] { load_target(files, {&target.dict}, paths[0], options); }),
                HasSubstr(".metadata: changed while it was being read"));
  }
}

TEST(Timeout, DoesNotEndARankThatIsSlowButMakesProgress) {
  using namespace std::chrono_literals;
  const Pattern weight{"w", {8 << 20}, DType::uint8};
  const std::string path = shared_path();
  save(TestState::filled().add(weight, cut(0)).dict, path, saving("safetensors"));
  TestState target = TestState::blank().add(weight, whole());
  const LoadOptions options{.group = mpi_group(MPI_COMM_WORLD), .memory = 1 << 20};
  options.group.set_timeout(2s);
  // The slow rank is the leader on an even number of ranks. Its reads take over 3 s in all.
  WatchedFiles files;
  files.on_access = [](const WatchedFiles::Access& access) {
    if (rank() == ranks() % 2 && access.fetches()) std::this_thread::sleep_for(access.size * 400ns);
  };
  load_target(files, {&target.dict}, path, options);
  EXPECT_EQ(target.faults(), "");
}

}  // namespace
}  // namespace shardwright::test
