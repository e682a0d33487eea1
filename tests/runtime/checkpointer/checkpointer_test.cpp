#include <fstream>
#include <future>

#include "runtime/checkpointer/run.h"
#include "tests/runtime/checkpointer/steps.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

class RunFolder : public WithCheckpoints {
 protected:
  void save_steps(const Steps& steps, const CheckpointerOptions& options = {}) const {
    Checkpointer run(folder, options);
    for (const std::int64_t step : steps) run.save(step, marked(static_cast<int>(step)));
  }
  std::string data_file(int step) const {
    const std::string path = folder + "/step_" + std::to_string(step) + "/";
    return path + names_in(path).back();
  }
  void flip_a_weight(int step) const {
    std::fstream file(data_file(step));
    file.seekp(static_cast<std::streamoff>(fs::file_size(data_file(step)) / 2)).put('x');
  }

  const std::string folder = new_path();
};

TEST_F(RunFolder, AFirstStartLoadsNothingAndMakesNothing) {
  Dict state = marked(3);
  EXPECT_EQ(Checkpointer(folder).resume(state).step, std::nullopt);
  EXPECT_EQ(mark_of(state), 3);
  EXPECT_FALSE(fs::exists(folder));
}

TEST_F(RunFolder, StepsAreOrderedAsNumbersAndAnyReaderTakesTheNewest) {
  save_steps({9, 10, 100});
  EXPECT_EQ(Checkpointer(folder).steps(), (Steps{9, 10, 100}));
  EXPECT_EQ(resumed_mark(folder), 100);
  EXPECT_EQ(resumed_mark(folder, {.step = 10}), 10);
  EXPECT_EQ(mark_of(read(folder).as<Dict>()), 100);
  EXPECT_THAT(error_of<UsageError>([&] { resumed_mark(folder, {.step = 11}); }),
              HasSubstr("step_10"));
}

TEST_F(RunFolder, InitFromCountsOnlyOnAFirstStart) {
  const ResumeOptions options{.init_from = saved(marked(5), ".pt")};
  EXPECT_EQ(resumed_mark(folder, options), 5);
  Dict nested{{"model", marked(0)}, {"epoch", 0}};
  Checkpointer(folder).resume(nested, {.init_from = options.init_from, .init_into = "model"});
  EXPECT_EQ(mark_of(nested.at("model").as<Dict>()), 5);
  save_steps({10});
  EXPECT_EQ(resumed_mark(folder, options), 10);
}

TEST_F(RunFolder, KeepsTheLastFewAndEveryKthAndWhatIsNotItsOwn) {
  fs::create_directories(folder + "/step_5");
  std::ofstream(folder + "/step_5/notes.txt") << "mine";
  std::ofstream(folder + "/log.tmp") << "mine";
  save_steps({10, 20, 30, 40, 50, 60, 70}, {.keep = 2, .keep_every = 30});
  EXPECT_EQ(names_in(folder), (Names{"log.tmp", "step_30", "step_5", "step_60", "step_70"}));
}

TEST_F(RunFolder, DamagedStepsArePassedOverWithTheirReasons) {
  save_steps({10, 20, 30, 40});
  flip_a_weight(20);
  fs::resize_file(data_file(30), 100);
  fs::remove(folder + "/step_40/index.h5");
  Dict state = marked(0);
  const Resumption resumed = Checkpointer(folder).resume(state);
  EXPECT_EQ(resumed.step, 10);
  EXPECT_EQ(mark_of(state), 10);
  EXPECT_THAT(
      resumed.report.warnings,
      ElementsAre(AllOf(StartsWith("step 40"), HasSubstr("never finished")),
                  AllOf(StartsWith("step 30"), HasSubstr("truncated")),
                  AllOf(StartsWith("step 20"), HasSubstr("checksum"), HasSubstr(data_file(20)))));
  EXPECT_THROW(resumed_mark(folder, {.step = 20}), FormatError);
}

TEST_F(RunFolder, StepsThatCannotBeLoadedAreNeverAFreshStart) {
  save_steps({10, 20});
  Dict other{{"bias", floats({0})}};
  EXPECT_THROW(Checkpointer(folder).resume(other), MismatchError);
  flip_a_weight(10);
  flip_a_weight(20);
  const ResumeOptions options{.init_from = saved(marked(5))};
  EXPECT_THAT(error_of<FormatError>([&] { resumed_mark(folder, options); }),
              AllOf(HasSubstr("step 10"), HasSubstr("step 20")));
  EXPECT_THROW(resumed_mark(options.init_from), UsageError);
}

TEST_F(RunFolder, ARollbackSetsNewerStepsAside) {
  save_steps({10, 20, 30});
  Checkpointer run(folder, {.keep = 1});
  Dict state = marked(0);
  run.resume(state, {.step = 10});
  EXPECT_EQ(run.save(20, marked(21)).warnings.size(), 2);
  EXPECT_EQ(resumed_mark(folder), 21);
  const Names names = names_in(folder);
  ASSERT_THAT(names,
              ElementsAre("step_20", StartsWith("step_20.aside-"), StartsWith("step_30.aside-")));
  EXPECT_EQ(mark_of(read(folder + "/" + names[1]).as<Dict>()), 20);
  EXPECT_EQ(mark_of(read(folder + "/" + names[2]).as<Dict>()), 30);
}

TEST_F(RunFolder, ADamagedStepDoesNotCountAmongThoseKept) {
  save_steps({10, 20});
  flip_a_weight(20);
  Checkpointer run(folder, {.keep = 2});
  Dict state = marked(0);
  run.resume(state);
  run.save(30, marked(30));
  EXPECT_EQ(run.steps(), (Steps{10, 30}));
}

// Holds a save just before it writes its tensors.
struct HeldFiles {
  HeldFiles() {
    files.on_access = [this](const WatchedFiles::Access& access) {
      if (access.action != "write" || access.size < 12000) return;
      std::call_once(once, [&] { has_arrived.set_value(); });
      released.wait();
    };
  }
  WatchedFiles files;
  std::once_flag once;
  std::promise<void> has_arrived;
  std::promise<void> release;
  std::shared_future<void> released = release.get_future();
};

TEST_F(RunFolder, AnotherJobsSaveIsSparedWhileItLivesAndClearedOnceItIsDead) {
  HeldFiles held;
  auto other = std::async(std::launch::async,
                          [&] { shardwright::Run(held.files, folder, {}).save(20, marked(21)); });
  held.has_arrived.get_future().wait();
  const std::string corpse = new_path();
  fs::copy(folder, corpse, fs::copy_options::recursive);

  save_steps({20}, {.keep = 1});
  held.release.set_value();
  other.get();
  const Names names = names_in(folder);
  ASSERT_THAT(names, ElementsAre("step_20", StartsWith("step_20.aside-")));
  EXPECT_EQ(resumed_mark(folder), 21);
  EXPECT_EQ(mark_of(read(folder + "/" + names[1]).as<Dict>()), 20);

  ASSERT_EQ(names_in(corpse).size(), 2);
  Checkpointer(corpse).save(1, marked(1));
  EXPECT_EQ(names_in(corpse), Names{"step_1"});
}

using AsyncSave = RunFolder;

TEST_F(AsyncSave, ReturnsBeforeTheWritingAndSavesTheStateOfThatMoment) {
  HeldFiles held;
  Dict state = marked(1);
  const PendingSave pending = shardwright::Run(held.files, folder, {}).async_save(1, state);
  state.at("weight").as<Tensor>().copy_from(marked(2).at("weight").as<Tensor>());
  held.has_arrived.get_future().wait();
  EXPECT_FALSE(pending.done());
  EXPECT_EQ(Checkpointer(folder).steps(), Steps{});
  held.release.set_value();
  EXPECT_EQ(pending.wait().tensors, 1);
  EXPECT_TRUE(pending.done());
  EXPECT_EQ(resumed_mark(folder), 1);
}

TEST_F(AsyncSave, ReusesItsPlanOnlyWhileTheStructureStays) {
  Checkpointer run(folder);
  Dict state = marked(1);
  const auto reuses = [&](int step) {
    const bool reused = run.async_save(step, state).wait().reused_plan;
    const Dict found = read(folder).as<Dict>();
    EXPECT_EQ(keys_of(found), keys_of(state));
    EXPECT_EQ(found.at("mark"), state.at("mark"));
    EXPECT_EQ(floats_of(found.at("weight")), floats_of(state.at("weight")));
    return reused;
  };
  reuses(1);
  state = marked(2);
  EXPECT_TRUE(reuses(2));
  state["mark"] = "text";
  EXPECT_TRUE(reuses(3));
  state["mark"] = List{1, 2};
  EXPECT_FALSE(reuses(4));
  state["weight"] = floats(Floats(90000, 4));
  EXPECT_FALSE(reuses(5));
  state["tied"] = state["weight"];
  EXPECT_FALSE(reuses(6));
  state["tied"] = state["weight"].as<Tensor>().clone();
  EXPECT_FALSE(reuses(7));
}

TEST_F(AsyncSave, AnErrorComesOutOnceAtWaitOrAtTheNextSave) {
  WatchedFiles full;
  full.on_access = [](const WatchedFiles::Access& access) {
    if (access.action == "write" && access.size >= 12000) throw IoError("no space");
  };
  shardwright::Run failing(full, folder, {});
  EXPECT_THROW(failing.async_save(1, marked(1)).wait(), IoError);
  failing.async_save(2, marked(2));
  EXPECT_THAT(error_of<IoError>([&] { save_steps({3}); }),
              AllOf(HasSubstr("step_2"), HasSubstr("no space")));
  save_steps({4});
  EXPECT_EQ(names_in(folder), Names{"step_4"});
}

TEST_F(AsyncSave, WritesEveryFormat) {
  for (const char* format :
       {"hdf5", "h5", "torch", "torch-legacy", "torch-sharded", "dcp", "safetensors", "hf"}) {
    const std::string path = new_path();
    async_save(marked(4), path, {.format = format, .sync = false}).wait();
    EXPECT_EQ(mark_of(read(path).as<Dict>()), 4) << format;
  }
}

}  // namespace
}  // namespace shardwright::test
