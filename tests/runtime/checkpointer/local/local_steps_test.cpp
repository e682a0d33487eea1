#include <csignal>
#include <fstream>
#include <future>
#include <random>

#include <shardwright/preemption.h>

#include "runtime/checkpointer/list_steps.h"
#include "runtime/jobs/average/last_steps.h"
#include "tests/runtime/checkpointer/local/cluster.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Hosts 0 and 2 keep each other's copies, and so do 1 and 3.
const Cluster::Placement kFour{0, 1, 2, 3};

class LocalSteps : public testing::Test {
 protected:
  /// A host's copy of a file of a step.
  std::string file_of(int host, int step, const std::string& name) const {
    const std::string folder =
        Cluster::find(cluster.disk_of(host), "step_" + std::to_string(step) + ".").at(0);
    return Cluster::find(folder, name).at(0);
  }
  /// In the `block`th block of a data file's matrix, or near it.
  static void flip_bit(const std::string& path, std::int64_t block) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const std::int64_t offset = 8192 + block * 16384;
    const auto byte = static_cast<char>(file.seekg(offset).get() ^ 1);
    file.seekp(offset).put(byte);
  }
  /// From now on, writing a data file to the run folder first calls `wait`.
  void hold_drains(const std::function<void()>& wait) {
    cluster.disk = &watched;
    watched.on_access = [wait](const WatchedFiles::Access& access) {
      if (access.action == "create" && access.path.find("/shared/") != access.path.npos &&
          access.path.find("/shard-") != access.path.npos)
        wait();
    };
  }

  Scratch scratch;
  Cluster cluster{scratch.path("cluster")};
  WatchedFiles watched;
};

TEST(Hosts, KeepEachShardOnAsManyHostsAsThereAreCopies) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::string> names(1 + random() % 24);
    for (std::string& name : names) name = std::to_string(random() % 9);
    const Hosts hosts(names);
    const int copies = 1 + static_cast<int>(random() % hosts.count());
    std::vector<std::multiset<std::string>> holders;
    holders.reserve(names.size());
    for (const std::string& name : names) holders.push_back({name});
    const std::vector<std::vector<int>> kept = hosts.place_copies(copies);
    for (std::size_t rank = 0; rank < kept.size(); ++rank) {
      for (const int shard : kept[rank]) holders[shard].insert(names[rank]);
    }
    for (const auto& some : holders) {
      EXPECT_EQ(std::ssize(some), copies);
      EXPECT_EQ(std::ssize(std::set(some.begin(), some.end())), copies);
    }
  }
}

TEST_F(LocalSteps, AnyHostsButAllHoldersMayGoAndTheRestResumeInAnyOrder) {
  std::mt19937 random(11);
  for (int trial = 0; trial < 12; ++trial) {
    Cluster own(scratch.path(std::to_string(trial)));
    const int count = 2 + static_cast<int>(random() % 4);
    const int copies = 2 + static_cast<int>(random() % std::min(count - 1, 2));
    const auto place = [&](int first, int end) {
      Cluster::Placement hosts;
      for (int host = first; host < end; ++host) hosts.insert(hosts.end(), 1 + random() % 2, host);
      std::ranges::shuffle(hosts, random);
      return hosts;
    };
    own.options.copies = copies;
    own.job(place(0, count), [&](const Member& member) {
      member.run.async_save(1, state_of_mark(1, member.group));
      member.run.async_save(2, state_of_mark(2, member.group));
    });
    own.options.copies = 1;
    const Restart found = own.restart(place(copies - 1, count + trial % 2), {}, trial % 3 % 2);
    EXPECT_EQ(found.mark, 2) << "trial " << trial << ": " << found.error;
    EXPECT_THAT(found.report.warnings, IsEmpty());
    EXPECT_THAT(own.durable_steps(), IsEmpty());
  }
}

TEST_F(LocalSteps, EachRankReadsTheNearestCopy) {
  cluster.train({0, 1}, {10, 11});
  ByteOrigins from = cluster.restart({1, 0}).report.origins;
  EXPECT_EQ(from.own_host, 200'000 + 2 * 512);
  EXPECT_EQ(from.other_hosts + from.run_folder, 0);
  from = cluster.restart({0, 1, 5, 6}, {}, 1).report.origins;
  EXPECT_EQ(from.own_host, 100'000 + 2 * 512);
  EXPECT_EQ(from.other_hosts, 100'000 + 2 * 512);
  EXPECT_EQ(cluster.restart({0, 1}, {.step = 10}).report.origins.run_folder, 0);
  EXPECT_EQ(cluster.restart({5, 6}).report.origins.run_folder, 200'000 + 2 * 512);
}

TEST_F(LocalSteps, WithoutBothHoldersTheDurableStepIsTakenAndSaidToBe) {
  cluster.train(kFour, {10, 11, 12});
  const Restart found = cluster.restart({1, 3, 4});
  EXPECT_EQ(found.mark, 10);
  EXPECT_THAT(found.report.warnings,
              ElementsAre(HasSubstr("step 12 was passed over"), HasSubstr("only 3 of its 5 files"),
                          "resumed from the run folder's durable step 10"));
  EXPECT_THAT(cluster.restart({4, 5}).report.warnings,
              ElementsAre(HasSubstr("may not be the newest")));
  cluster.options = {};
  EXPECT_THAT(cluster.restart(kFour).report.warnings, ElementsAre(HasSubstr("with `local` looks")));
}

TEST_F(LocalSteps, ARunWhoseStepsAreAllAwayDoesNotStartAfresh) {
  cluster.train(kFour, {1});
  EXPECT_THAT(cluster.restart({1, 3}).error, HasSubstr("none of its steps can be loaded"));
  EXPECT_THAT(cluster.restart({4, 5}).error,
              HasSubstr("To start afresh, remove local_steps.2.json"));
  cluster.options = {};
  EXPECT_THAT(cluster.restart(kFour).error, HasSubstr("has no step to resume from"));
}

TEST_F(LocalSteps, TooFewHostsAreRefusedBeforeAnyTraining) {
  EXPECT_THAT(cluster.restart({0, 0, 0}).error, HasSubstr("2 copies of each shard need as many"));
  cluster.options.copies = 3;
  EXPECT_THAT(cluster.try_job({0, 1, 1}, [](const Member& member) { member.save(1); }),
              HasSubstr("the ranks are on 2"));
}

TEST_F(LocalSteps, HostsThatShareTheirLocalDirectoryAreRefused) {
  cluster.options.local = "/shared/scratch";
  EXPECT_THAT(cluster.try_job({0, 1}, [](const Member& member) { member.save(1); }),
              HasSubstr("2 hosts share this directory"));
}

TEST_F(LocalSteps, OptionsThatMeanNothingAreRefused) {
  for (const CheckpointerOptions& options :
       std::vector<CheckpointerOptions>{{.copies = 2},
                                        {.durable_every = 5},
                                        {.local = "s3://bucket/a"},
                                        {.local = "a", .copies = 0},
                                        {.local = "a", .durable_every = -1},
                                        {.local = "a", .keep_local = 0}})
    EXPECT_THROW(Checkpointer("run", options), UsageError);
}

TEST_F(LocalSteps, StepsThatHostsBringBackFromAnAbandonedLineAreNotUsed) {
  cluster.train({0, 1}, {10, 11, 12});
  cluster.job({2, 3}, [](const Member& member) {
    EXPECT_EQ(member.resume(), 10);
    member.save(11, 111);
  });
  EXPECT_EQ(cluster.restart(kFour).mark, 111);
  const Restart found = cluster.restart({0, 1});
  EXPECT_EQ(found.mark, 10);
  EXPECT_THAT(found.report.warnings, Contains(HasSubstr("stale step 12")));
  cluster.train(kFour, {13});
  EXPECT_THAT(cluster.steps_on(0), ElementsAre(13));
}

TEST_F(LocalSteps, AJobWithoutLocalStepsMakesTheNewerOnesStaleToo) {
  cluster.train({0, 1}, {10, 15});
  const CheckpointerOptions with_local = std::exchange(cluster.options, {});
  cluster.train({0, 1}, {12});
  cluster.options = with_local;
  EXPECT_EQ(cluster.restart({0, 1}).mark, 12);
}

TEST_F(LocalSteps, GoingBackSetsTheLaterDurableStepsAside) {
  cluster.train(kFour, {10, 20, 21});
  cluster.job(kFour, [](const Member& member) {
    EXPECT_EQ(member.resume({.step = 10}), 10);
    EXPECT_THAT(member.save(11).warnings,
                AllOf(Contains(HasSubstr("set aside")), Contains(HasSubstr("local step 21"))));
    member.save(13);
    member.save(12);  // Without a resume.
    EXPECT_THAT(member.run.steps(), ElementsAre(10, 11, 12));
  });
  EXPECT_EQ(cluster.restart(kFour).mark, 12);
  EXPECT_THAT(Cluster::find(cluster.root, "step_20.aside"), testing::SizeIs(1));
}

TEST_F(LocalSteps, AStepThatIsSavedAgainReplacesItselfInBothTiers) {
  cluster.train(kFour, {10});
  cluster.job(kFour, [](const Member& member) {
    member.resume();
    EXPECT_THAT(member.save(10, 7).warnings, IsEmpty());
    member.save(10, 8);
  });
  EXPECT_EQ(cluster.restart(kFour).mark, 8);
  EXPECT_EQ(cluster.restart({4, 5}).mark, 8);
  EXPECT_THAT(Cluster::find(cluster.root + "/shared", "step_"), testing::SizeIs(1));
}

TEST_F(LocalSteps, OtherRunsInTheSameScratchFolderAreNeitherUsedNorRemoved) {
  namespace fs = std::filesystem;
  const std::string shared = cluster.root + "/shared";
  cluster.train(kFour, {10, 15});
  fs::rename(shared + "/run", shared + "/moved");
  EXPECT_EQ(cluster.restart(kFour).mark, 0);
  cluster.train(kFour, {1, 2, 3});
  EXPECT_EQ(cluster.restart(kFour).mark, 3);

  fs::copy(shared + "/moved", shared + "/copy", fs::copy_options::recursive);
  cluster.folder = "/shared/moved";
  cluster.train(kFour, {16});
  fs::remove_all(shared + "/copy");
  fs::copy(shared + "/moved", shared + "/copy", fs::copy_options::recursive);
  cluster.folder = "/shared/copy";
  EXPECT_THAT(cluster.restart(kFour).report.warnings,
              ElementsAre(HasSubstr("is a copy of the run")));
  cluster.train(kFour, {11, 12, 13});
  EXPECT_EQ(cluster.restart(kFour).mark, 13);
  cluster.folder = "/shared/moved";
  EXPECT_EQ(cluster.restart(kFour).mark, 16);
  EXPECT_THAT(cluster.steps_on(0), ElementsAre(2, 3, 12, 13, 15, 16));
}

TEST_F(LocalSteps, NeedNoSharedFolderAtAll) {
  cluster.folder = "/own/run";
  cluster.options.durable_every = 0;
  cluster.train(kFour, {1, 2});
  cluster.train({4, 3, 2, 1}, {3});
  EXPECT_EQ(cluster.restart({5, 1, 2, 3}).mark, 3);
}

TEST_F(LocalSteps, DamageInOneCopyOrInDifferentBlocksOfBothCostsNothing) {
  cluster.train(kFour, {10, 11});
  flip_bit(file_of(0, 11, "shard-00000"), 0);
  std::filesystem::resize_file(file_of(0, 11, "index"), 100);
  std::filesystem::resize_file(file_of(1, 11, "shard-00001"), 20'000);
  Restart found = cluster.restart(kFour);
  EXPECT_EQ(found.mark, 11);
  EXPECT_THAT(found.report.warnings, ElementsAre(HasSubstr("index.h5"), HasSubstr("shard-00000"),
                                                 HasSubstr("shard-00001")));
  flip_bit(file_of(2, 11, "shard-00000"), 1);
  flip_bit(file_of(2, 11, "shard-00000"), 2);
  EXPECT_EQ(cluster.restart({3, 2, 1, 0, 4}, {}, 1).mark, 11);
  cluster.job(kFour, [](const Member& member) { member.run.drain(); });
  EXPECT_EQ(cluster.restart({4, 5}).mark, 11);
}

TEST_F(LocalSteps, ABlockThatIsDamagedEverywhereGivesTheDurableCopyOrAnOlderStep) {
  cluster.train(kFour, {10, 11});
  for (const int step : {11, 10}) {
    for (const int host : {0, 2}) flip_bit(file_of(host, step, "shard-00002"), 1);
    const Restart found = cluster.restart(kFour);
    EXPECT_EQ(found.mark, 10);
    EXPECT_EQ(found.report.origins.run_folder > 0, step == 10);
    ASSERT_EQ(found.passed_over.size(), 1);
    EXPECT_THAT(found.passed_over[0].reason, HasSubstr("has no sound copy"));
  }
  EXPECT_THAT(cluster.restart(kFour, {.step = 11}).error, HasSubstr("no copy of step 11"));
}

TEST_F(LocalSteps, ACopyThatCannotBeReadIsPassedOverForAnother) {
  cluster.train(kFour, {1});
  cluster.disk = &watched;
  watched.on_access = [](const WatchedFiles::Access& access) {
    if (access.fetches() && access.path.find("/host1/") != access.path.npos)
      throw IoError(access.path + ": cannot read: I/O error");
  };
  const Restart found = cluster.restart(kFour);
  EXPECT_EQ(found.mark, 1);
  EXPECT_THAT(found.report.warnings, Contains(HasSubstr("on host1")));
}

TEST_F(LocalSteps, ASlowDrainHoldsUpNoSaveAndItsStepIsNotPruned) {
  std::promise<void> release;
  hold_drains([released = release.get_future().share()] { released.wait(); });
  cluster.options.keep_local = 1;
  cluster.job(kFour, [&](const Member& member) {
    for (const int step : {10, 11, 20, 21, 22}) member.save(step);
    if (member.group.rank() == 0) {
      EXPECT_THAT(cluster.steps_on(3), ElementsAre(10, 20, 22));
      EXPECT_THAT(cluster.durable_steps(), IsEmpty());
      release.set_value();
    }
    member.run.wait();
    member.save(23);
  });
  EXPECT_THAT(cluster.durable_steps(), ElementsAre(10, 20));
  EXPECT_THAT(cluster.steps_on(3), ElementsAre(23));
}

TEST_F(LocalSteps, ByDefaultTheNewestStepIsDrainedAndSoAreMilestones) {
  std::promise<void> release;
  hold_drains([released = release.get_future().share()] { released.wait(); });
  cluster.options = {.keep = 1, .keep_every = 3, .local = kLocal, .keep_local = 1};
  cluster.job(kFour, [&](const Member& member) {
    for (int step = 3; step <= 8; ++step) member.save(step);
    if (member.group.rank() != 0) return;
    EXPECT_THAT(cluster.steps_on(1), ElementsAre(3, 6, 8));
    release.set_value();
  });
  EXPECT_THAT(cluster.durable_steps(), ElementsAre(3, 6, 8));
}

TEST_F(LocalSteps, AStepThatIsSavedOnPreemptionIsDrained) {
  const Preemption preemption;
  cluster.train(kFour, {1});
  std::raise(SIGUSR1);
  cluster.train(kFour, {2});
  EXPECT_THAT(cluster.durable_steps(), ElementsAre(2));
}

TEST_F(LocalSteps, SavesGoOnWithoutTheRunFolderAndTheNextJobMakesUpTheDrain) {
  hold_drains([] { throw UsageError("the run folder is away"); });
  const std::string error = cluster.try_job(kFour, [&](const Member& member) {
    member.save(10);
    EXPECT_THROW(member.run.drain(), UsageError);
    for (const int step : {11, 12, 13}) member.save(step);
  });
  EXPECT_THAT(error, HasSubstr("step 10 could not be drained"));
  EXPECT_THAT(cluster.steps_on(0), ElementsAre(10, 12, 13));
  cluster.disk = &posix_store();
  cluster.train({3, 2, 1}, {14});
  EXPECT_EQ(cluster.restart({4, 5}).mark, 10);
}

TEST_F(LocalSteps, DrainGoesByTheSaveAndNotByItsNumber) {
  const auto drain = [](const Member& member) { member.run.drain(); };
  cluster.job(kFour, [](const Member& member) {
    member.save(5, 1);
    member.run.drain();
    member.save(5, 2);
  });
  EXPECT_EQ(cluster.restart({4, 5}).mark, 2);
  std::filesystem::remove_all(cluster.root + "/shared/run/step_5");
  save({{"mark", 3}}, cluster.root + "/shared/run/step_5");
  cluster.job(kFour, drain);
  EXPECT_EQ(cluster.restart({4, 5}).mark, 2);

  const std::string shard = Cluster::find(cluster.root + "/shared/run/step_5", "shard-").at(0);
  cluster.job(kFour, drain);
  EXPECT_TRUE(std::filesystem::remove(shard)) << "it was drained once more";
  cluster.job(kFour, [](const Member& member) {
    member.resume();
    member.run.drain();
  });
  EXPECT_EQ(cluster.restart({4, 5}).mark, 2);
}

TEST_F(LocalSteps, DrainFailsOnHostsThatLackTheNewestStep) {
  const auto drain = [](const Member& member) { member.run.drain(); };
  cluster.train(kFour, {10, 11});
  EXPECT_THAT(cluster.try_job({1, 3}, drain), HasSubstr("step 11 could not be drained"));
  EXPECT_THAT(cluster.try_job({4, 5}, drain), HasSubstr("cannot be drained from here"));
  EXPECT_THAT(cluster.durable_steps(), ElementsAre(10));
}

TEST_F(LocalSteps, ABacklogThatFillsTheDisksIsDrainedToMakeRoom) {
  cluster.options.durable_every = 0;
  cluster.options.keep_local = 3;
  cluster.train(kFour, {10, 20, 30});
  cluster.options = {.local = kLocal, .durable_every = 10, .keep_local = 1};
  cluster.disk = &watched;
  watched.on_access = [&](const WatchedFiles::Access& access) {
    if (access.action == "write" && access.path.find("/host2/") != access.path.npos &&
        cluster.steps_on(2).size() > 3)
      throw IoError(access.path + ": cannot write: No space left on device");
  };
  cluster.train(kFour, {31});
  EXPECT_THAT(cluster.durable_steps(), ElementsAre(10, 20, 30));
  EXPECT_EQ(cluster.restart(kFour).mark, 31);
}

TEST_F(LocalSteps, ThoseOfJobsThatARestoredRecordLacksAreLeftAlone) {
  namespace fs = std::filesystem;
  const std::string run = cluster.root + kRunFolder;
  cluster.train(kFour, {10});
  fs::copy(run, scratch.path("backup"), fs::copy_options::recursive);
  cluster.train(kFour, {11, 12});
  fs::remove_all(run);
  fs::rename(scratch.path("backup"), run);
  const Restart found = cluster.restart(kFour);
  EXPECT_EQ(found.mark, 10);
  EXPECT_THAT(found.report.warnings, Contains(HasSubstr("neither used nor removed")));
  cluster.train(kFour, {13, 14, 15});
  EXPECT_THAT(cluster.steps_on(0), ElementsAre(11, 12, 14, 15));
}

TEST_F(LocalSteps, TheTriesOfFailingDrainsDoNotGrowWithTheQueue) {
  std::promise<void> release;
  std::atomic<int> tries = 0;
  hold_drains([&, released = release.get_future().share()] {
    released.wait();
    ++tries;
    throw UsageError("the run folder is away");
  });
  cluster.options = {.local = kLocal, .copies = 1, .durable_every = 1};
  const std::string error = cluster.try_job({0}, [&](const Member& member) {
    for (int step = 1; step <= 12; ++step) member.save(step);
    release.set_value();
  });
  EXPECT_THAT(error, HasSubstr("could not be drained"));
  EXPECT_LE(tries, 4);
}

TEST_F(LocalSteps, AHostThatCannotLookStopsAResumeOnlyIfItMayHideANewerStep) {
  cluster.train(kFour, {10, 11, 12});
  for (const std::string unreadable : {"/step_12.", "/run-"}) {
    cluster.before_look = [&](std::string_view path) {
      if (path.find(unreadable) != path.npos) throw IoError("Permission denied");
    };
    EXPECT_THAT(cluster.restart(kFour).error, HasSubstr("a newer step may lie where"));
    EXPECT_EQ(cluster.restart(kFour, {.step = 10}).mark, 10);
  }
  cluster.before_look = nullptr;
  const std::string run = Cluster::find(cluster.disk_of(1), "run-").at(0);
  std::filesystem::remove_all(run);
  std::filesystem::create_symlink(run, run);  // Every look at it fails.
  const Restart found = cluster.restart(kFour);
  EXPECT_EQ(found.mark, 12) << found.error;
  EXPECT_THAT(found.report.warnings, Contains(HasSubstr("on host1")));
}

TEST_F(LocalSteps, DrainFailsIfTheStepThatWasResumedHasGone) {
  cluster.train(kFour, {10});
  const std::string error = cluster.try_job({4, 5}, [&](const Member& member) {
    member.resume();
    if (member.group.rank() == 0) std::filesystem::remove_all(cluster.root + "/shared/run/step_10");
    member.run.drain();
  });
  EXPECT_THAT(error, HasSubstr("no longer has step 10"));
}

TEST_F(LocalSteps, ADueStepOutlivesAJobThatHasOnlyPartOfIt) {
  const auto go_on = [](const Member& member, int step) {
    member.resume();
    return member.save(step).warnings;
  };
  hold_drains([] { throw UsageError("the run folder is away"); });
  const auto fails = HasSubstr("step 10 could not be drained");
  EXPECT_THAT(cluster.try_job(kFour, [&](const Member& member) { go_on(member, 10); }), fails);
  EXPECT_THAT(cluster.try_job({0, 1}, [&](const Member& member) { go_on(member, 11); }), fails);
  cluster.disk = &posix_store();
  const auto is_stranded = AllOf(HasSubstr("step 10 is due"), HasSubstr("only 3 of its 5 files"));
  const std::string error = cluster.try_job({0, 2}, [&](const Member& member) {
    EXPECT_THAT(go_on(member, 12), ElementsAre(is_stranded));
    for (const int step : {13, 14}) EXPECT_THAT(member.save(step).warnings, IsEmpty());
    member.run.drain();
  });
  EXPECT_THAT(error, is_stranded);
  EXPECT_THAT(cluster.durable_steps(), ElementsAre(14));
  cluster.train(kFour, {15});
  EXPECT_EQ(cluster.restart({4, 5}, {.step = 10}).mark, 10);
  EXPECT_THAT(cluster.steps_on(0), testing::Not(Contains(12)));
}

TEST_F(LocalSteps, ADueStepThatIsNotWholeIsGivenUpOnceKeepWouldHaveRemovedIt) {
  cluster.options.keep = 1;
  hold_drains([] { throw UsageError("the run folder is away"); });
  EXPECT_NE(cluster.try_job(kFour, [](const Member& member) { member.save(10); }), "");
  EXPECT_NE(cluster.try_job({0, 1}, [](const Member& member) { member.save(11); }), "");
  cluster.disk = &posix_store();
  cluster.job({0, 2}, [](const Member& member) {
    member.resume();
    EXPECT_THAT(member.save(20).warnings, Contains(HasSubstr("step 10 is due")));
    member.run.drain();
    member.save(21);
  });
  EXPECT_THAT(cluster.steps_on(0), ElementsAre(20, 21));
}

TEST_F(LocalSteps, NothingTakesTheDurableStepsThatAnInterruptedRollbackHasLeftBehind) {
  cluster.train(kFour, {10, 20, 30});
  cluster.disk = &watched;
  watched.on_access = [](const WatchedFiles::Access& access) {
    if (access.action == "rename" && access.path.find("/shared/run/step_") != access.path.npos)
      throw UsageError("the job ends here");
  };
  EXPECT_THAT(cluster.try_job(kFour,
                              [](const Member& member) {
                                member.resume({.step = 10});
                                member.save(15);
                              }),
              HasSubstr("the job ends here"));
  ASSERT_THAT(cluster.durable_steps(), ElementsAre(10, 20, 30));

  const std::string run = cluster.root + kRunFolder;
  Dict state{{"mark", 0}};
  load(state, run);
  EXPECT_EQ(state.at("mark").as<std::int64_t>(), 10);
  EXPECT_THAT(last_steps_of(posix_store(), run, 1).paths, ElementsAre(run + "/step_10"));
  HostView view(posix_store(), cluster.root, 0);
  EXPECT_THAT(describe_undrained_steps(view, kRunFolder), HasSubstr("the durable step 10,"));
  Communicator alone;
  std::vector<std::string> states;
  for (const ListedStep& step : list_steps(alone, view, kRunFolder, "").steps) {
    if (step.tier == "durable") states.push_back(step.state);
  }
  EXPECT_THAT(states, ElementsAre("whole", "stale", "stale"));
}

TEST_F(LocalSteps, AHostsEarlierSaveOfAStepGivesWayToTheRunFoldersLaterOne) {
  const std::string snapshot = scratch.path("snapshot");
  const auto restore = [&] {
    std::filesystem::remove_all(cluster.disk_of(0));
    std::filesystem::copy(snapshot, cluster.disk_of(0), std::filesystem::copy_options::recursive);
  };
  cluster.job({0, 1}, [&](const Member& member) {
    member.save(20, 1);
    member.run.wait();
    if (member.group.rank() == 0)
      std::filesystem::copy(cluster.disk_of(0), snapshot, std::filesystem::copy_options::recursive);
    for (const int mark : {2, 3}) member.save(20, mark);
  });
  restore();
  EXPECT_EQ(cluster.restart({0, 2}).mark, 3);
  cluster.try_job({0, 2}, [](const Member& member) { member.run.drain(); });
  EXPECT_EQ(cluster.restart({4, 5}).mark, 3);
  cluster.train({0, 2}, {21});
  EXPECT_EQ(cluster.restart({4, 5}).mark, 3);
  EXPECT_THAT(cluster.steps_on(0), ElementsAre(21));
}

TEST_F(LocalSteps, AStepThatPushesOutItsDurableTwinOrTheLastDurableStepIsDrained) {
  const auto go_back = [&](int to, int step, int mark) {
    cluster.job(kFour, [&](const Member& member) {
      member.resume({.step = to});
      member.save(step, mark);
    });
  };
  cluster.options.keep_local = 9;
  cluster.job(kFour, [](const Member& member) {
    for (const int step : {5, 10, 15}) member.save(step);
    member.run.drain();
  });
  go_back(10, 15, 1);
  EXPECT_EQ(cluster.restart({4, 5}).mark, 1);
  go_back(10, 12, 2);
  EXPECT_THAT(cluster.durable_steps(), ElementsAre(10));
  go_back(5, 7, 3);
  EXPECT_EQ(cluster.restart({4, 5}).mark, 3);
}

TEST_F(LocalSteps, AreTheirOwnersAlone) {
  cluster.train(kFour, {1});
  const std::string run = Cluster::find(cluster.disk_of(3), "run-").at(0);
  EXPECT_EQ(std::filesystem::status(run).permissions(), std::filesystem::perms::owner_all);
}

}  // namespace
}  // namespace shardwright::test
