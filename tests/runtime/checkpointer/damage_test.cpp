#include <fstream>
#include <random>
#include <thread>

#include "runtime/group/communicator.h"
#include "runtime/jobs/save/save.h"
#include "tests/runtime/checkpointer/steps.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using Damage = WithCheckpoints;

TEST_F(Damage, OfAThousandFlippedBitsNoneGivesAWrongValue) {
  Dict state = marked(3);
  state["plain"] = Dict{{"lr", 0.1}, {"names", List{"a", "b"}}, {7, Tuple{true, None()}}};
  const std::string path = new_path();
  convert(saved(state), path, {.output = {.sync = false}, .shards = 3});
  const Names files = names_in(path);
  std::mt19937 random(1);
  std::map<std::string, int> reported;
  for (int trial = 0; trial < 1000; ++trial) {
    const std::string file = path + "/" + files[trial % files.size()];
    const std::string sound = read_file(file);
    const std::size_t bit = random() % (8 * sound.size());
    std::string flipped = sound;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    std::ofstream(file, std::ios::in) << flipped;
    SCOPED_TRACE(file + ", bit " + std::to_string(bit));
    try {
      const Dict found = read(path).as<Dict>();
      EXPECT_EQ(keys_of(found), keys_of(state));
      EXPECT_EQ(mark_of(found), 3);
      EXPECT_EQ(found.at("plain"), state.at("plain"));
    } catch (const FormatError& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr(file));
      ++reported[file];
    }
    std::ofstream(file, std::ios::in) << sound;
  }
  EXPECT_EQ(reported.size(), 4);
}

TEST(StallDeathTest, ALoneRankThatIsStuckInAWriteEndsWithItsPhase) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto save_to_dead_server = [] {
    WatchedFiles files;
    auto scratch = std::make_unique<Scratch>();
    const SaveOptions options;
    options.group.set_timeout(std::chrono::milliseconds(300));
    files.on_access = [&](const WatchedFiles::Access& access) {
      if (access.action != "reopen") return;
      scratch.reset();
      std::this_thread::sleep_for(std::chrono::minutes(1));
    };
    save_now({files, [] { return marked(1); }, scratch->path("out"), options});
  };
  EXPECT_EXIT(save_to_dead_server(), testing::ExitedWithCode(2),
              "rank 0 showed no progress .* while writing");
}

TEST(StallDeathTest, AForkedChildIsWatchedToo) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer allows no new thread after a fork";
#endif
  GTEST_FLAG_SET(death_test_style, "fast");
  const Group group;
  group.barrier();
  const auto stall = [&] {
    group.set_timeout(std::chrono::milliseconds(100));
    group.communicator().together("sleeping",
                                  [] { std::this_thread::sleep_for(std::chrono::seconds(20)); });
  };
  EXPECT_EXIT(stall(), testing::ExitedWithCode(2), "no progress .* while sleeping");
}

}  // namespace
}  // namespace shardwright::test
