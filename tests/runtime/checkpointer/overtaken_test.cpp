#include <mutex>

#include "runtime/checkpointer/run.h"
#include "tests/runtime/checkpointer/steps.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

// A job that resumes or saves while another, which has not ended yet, changes the folder.
class Overtaken : public WithCheckpoints {
 protected:
  void SetUp() override {
    other_job.save(10, marked(10));
    other_job.save(20, marked(20));
  }

  // The change comes after the index of step 20 is read, and before its data file is opened.
  Resumption resume_during(const std::function<void()>& change) {
    WatchedFiles files;
    std::once_flag once;
    files.on_access = [&](const WatchedFiles::Access& access) {
      if (access.action == "open" && access.path.find("step_20/shard-") != std::string::npos)
        std::call_once(once, change);
    };
    return shardwright::Run(files, folder, {}).resume(state, {});
  }

  const std::string folder = new_path();
  Checkpointer other_job{folder};
  Dict state = marked(0);
};

TEST_F(Overtaken, APrunedStepIsNoDamage) {
  const std::string newer = saved(marked(30));
  const Resumption resumed = resume_during([&] {
    std::filesystem::rename(newer, folder + "/step_30");
    std::filesystem::remove_all(folder + "/step_20");
  });
  EXPECT_EQ(mark_of(state), 30);
  EXPECT_THAT(resumed.passed_over, testing::IsEmpty());
  EXPECT_THAT(resumed.report.warnings, testing::IsEmpty());
}

TEST_F(Overtaken, AStepThatIsSavedAgainIsReadAgain) {
  const std::string again = saved(marked(21));
  const Resumption resumed = resume_during([&] {
    std::filesystem::remove_all(folder + "/step_20");
    std::filesystem::rename(again, folder + "/step_20");
  });
  EXPECT_EQ(resumed.step, 20);
  EXPECT_EQ(mark_of(state), 21);
  EXPECT_THAT(resumed.passed_over, testing::IsEmpty());
}

TEST_F(Overtaken, AStepThatIsReplacedWhileItIsReadIsNotTakenForTheResumedOne) {
  const std::string again = saved(marked(21));
  WatchedFiles files;
  std::once_flag once;
  files.on_access = [&](const WatchedFiles::Access& access) {
    if (access.action == "open" || access.path.find("step_20/shard-") == std::string::npos) return;
    std::call_once(once, [&] {
      std::filesystem::remove_all(folder + "/step_20");
      std::filesystem::rename(again, folder + "/step_20");
    });
  };
  shardwright::Run run(files, folder, {});
  run.resume(state, {});
  ASSERT_EQ(mark_of(state), 20);
  EXPECT_THAT(run.save(20, state).warnings, testing::Contains(testing::HasSubstr("set aside")));
}

TEST_F(Overtaken, AStepThatIsReplacedOnceItIsPublishedIsNotTakenForTheSavedOne) {
  struct Replacing final : ForwardingStore {
    using ForwardingStore::ForwardingStore;
    void rename(const std::string& from, const std::string& to, bool replace) override {
      ForwardingStore::rename(from, to, replace);
      if (!to.ends_with("step_30") || !std::filesystem::exists(theirs)) return;
      std::filesystem::remove_all(to);
      std::filesystem::rename(theirs, to);
    }
    std::string theirs;
  } files;
  files.theirs = saved(marked(31));
  shardwright::Run run(files, folder, {});
  run.save(30, marked(30));
  EXPECT_THAT(run.save(30, marked(30)).warnings,
              testing::Contains(testing::HasSubstr("set aside")));
}

TEST_F(Overtaken, AFolderThatIsEmptiedIsNoFreshStart) {
  EXPECT_THAT([&] { resume_during([&] { std::filesystem::remove_all(folder); }); },
              testing::ThrowsMessage<IoError>(testing::HasSubstr("its steps were removed")));
}

}  // namespace
}  // namespace shardwright::test
