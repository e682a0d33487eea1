#include <random>

#include "runtime/checkpointer/run.h"
#include "tests/runtime/checkpointer/fragile_disk.h"
#include "tests/runtime/checkpointer/steps.h"

namespace shardwright::test {
namespace {

using testing::AnyOf;

constexpr int kOld = 1;
constexpr int kNew = 2;

// A save that replaces what a restart would read. Each function gets the disk's root.
struct Replacement {
  std::string name;
  std::function<void(const std::string&)> prepare;
  std::function<void(Store&, const std::string&)> replace;
  std::function<std::int64_t(const std::string&)> restart;
};

Replacement overwriting(const std::string& format) {
  const SaveOptions options{.format = format, .overwrite = true};
  return {format == "torch-sharded" ? "ranks" : format,
          [=](const std::string& root) { save(marked(kOld), root + "/out", options); },
          [=](Store& files, const std::string& root) {
            save_now({files, [] { return marked(kNew); }, root + "/out", options});
          },
          [](const std::string& root) { return mark_of(read(root + "/out").as<Dict>()); }};
}

// The run has steps 10 and 20, resumes from `from`, and saves `step`, keeping only that.
Replacement stepping(const std::string& name, std::int64_t from, std::int64_t step) {
  return {name,
          [](const std::string& root) {
            Checkpointer run(root + "/run");
            run.save(10, marked(7));
            run.save(20, marked(kOld));
          },
          [=](Store& files, const std::string& root) {
            shardwright::Run run(files, root + "/run", {.keep = 1});
            Dict state = marked(0);
            run.resume(state, {.step = from});
            run.save(step, marked(kNew));
          },
          [](const std::string& root) {
            Dict state = marked(0);
            EXPECT_THAT(Checkpointer(root + "/run").resume(state).passed_over, testing::IsEmpty());
            return mark_of(state);
          }};
}

class PowerCut : public testing::TestWithParam<Replacement> {
 protected:
  // With no unsynced change of names surviving, with all, and with a few choices of them.
  void expect_after_cuts(const FragileDisk& disk, const testing::Matcher<std::int64_t>& mark,
                         int choices) {
    for (int trial = 0; trial < 2 + choices; ++trial) {
      const Scratch after;
      disk.cut_power(after.path("disk"),
                     [&] { return trial < 2 ? trial == 1 : random_() % 2 == 0; });
      EXPECT_THAT(GetParam().restart(after.path("disk")), mark) << "trial " << trial;
    }
  }

  static std::string prepared(const Scratch& scratch) {
    std::filesystem::create_directory(scratch.path("disk"));
    GetParam().prepare(scratch.path("disk"));
    return scratch.path("disk");
  }

 private:
  std::mt19937 random_{5};
};

TEST_P(PowerCut, AtAnyMomentLeavesTheOldCheckpointOrTheNew) {
  const Scratch scratch;
  const std::string root = prepared(scratch);
  FragileDisk disk(root);
  int operations = 0;
  disk.before = [&](std::string_view operation) {
    SCOPED_TRACE(testing::Message() << "before operation " << operations++ << ", " << operation);
    expect_after_cuts(disk, AnyOf(kOld, kNew), 4);
  };
  GetParam().replace(disk, root);
  EXPECT_GT(operations, 8);
  expect_after_cuts(disk, kNew, 4);
}

TEST_P(PowerCut, AfterAFailureOfAnyOperationDoesToo) {
  // Until a save ends before it comes to the failing operation.
  for (int failing = 0, operations = 0; failing <= operations; ++failing) {
    SCOPED_TRACE(testing::Message() << "operation " << failing << " fails");
    const Scratch scratch;
    const std::string root = prepared(scratch);
    FragileDisk disk(root);
    operations = 0;
    disk.before = [&](std::string_view) {
      if (operations++ == failing) throw IoError("injected");
    };
    const bool has_failed =
        error_of<IoError>([&] { GetParam().replace(disk, root); }) == "injected";
    const auto allowed = has_failed ? AnyOf(kOld, kNew) : AnyOf(kNew, kNew);
    EXPECT_THAT(GetParam().restart(root), allowed);
    expect_after_cuts(disk, allowed, 1);

    // Nor does it stand in the way of the next save.
    GetParam().prepare(root);
    EXPECT_EQ(GetParam().restart(root), kOld);
  }
}

INSTANTIATE_TEST_SUITE_P(, PowerCut,
                         testing::Values(stepping("next_step", 20, 30),
                                         stepping("same_step", 20, 20),
                                         stepping("rollback", 10, 15), overwriting("hdf5"),
                                         overwriting("torch"), overwriting("dcp"),
                                         overwriting("torch-sharded")),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace shardwright::test
