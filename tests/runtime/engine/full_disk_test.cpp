#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "runtime/jobs/save/save.h"
#include "tests/support/scratch.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

Dict state_at_step(int step) {
  const Tensor weight = Tensor::empty({400'000}, DType::int32);
  std::ranges::fill(weight.values<int>(), step);
  return {{"weight", weight}, {"step", step}};
}

void expect_step(const std::string& path, int step) {
  const Dict state = read(path).as<Dict>();
  EXPECT_EQ(state.at("step"), Value(step));
  EXPECT_EQ(std::ranges::count(state.at("weight").as<Tensor>().values<int>(), step), 400'000);
}

std::set<std::filesystem::path> everything_in(const Scratch& scratch) {
  return {std::filesystem::recursive_directory_iterator(scratch.path()), {}};
}

TEST(FullDisk, AtAnyPointOfASaveLeavesTheOldCheckpointAndNothingElse) {
  for (const char* name : {"native", "one.safetensors"}) {
    const Scratch scratch;
    const std::string path = scratch.path(name);
    save(state_at_step(1), path, {.sync = false});
    const auto before = everything_in(scratch);
    const SaveOptions options{.overwrite = true, .sync = false, .memory = 2 << 20, .threads = 2};
    int room = 0;
    for (;; ++room) {
      SCOPED_TRACE(std::string(name) + ", full after " + std::to_string(room) + " operations");
      std::atomic<int> left = room;
      WatchedFiles files;
      files.on_access = [&](const WatchedFiles::Access& access) {
        if (!access.fetches() && access.action != "open" && --left < 0) throw IoError("no space");
      };
      const std::string error = error_of<IoError>([&] {
        save_now({files, [] { return state_at_step(2); }, path, options});
      });
      if (left >= 0) break;
      ASSERT_EQ(error, "no space");
      ASSERT_EQ(everything_in(scratch), before);
      expect_step(path, 1);
    }
    EXPECT_GT(room, 5);
    expect_step(path, 2);
    EXPECT_EQ(everything_in(scratch).size(), before.size());
  }
}

}  // namespace
}  // namespace shardwright::test
