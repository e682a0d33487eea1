// Every write tidies up after dead ones. However their steps interleave, it must spare the living.
#include <condition_variable>
#include <filesystem>
#include <future>
#include <mutex>
#include <thread>

#include "formats/common/publish/replacement.h"
#include "formats/registry/registry.h"
#include "runtime/checkpointer/folder/leftovers.h"
#include "tests/runtime/states.h"
#include "tests/support/dice.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

// Runs jobs one at a time, and lets seeded dice choose the next whenever one calls pass().
class Turns {
 public:
  explicit Turns(int seed) : dice_(seed) {}

  void run(const std::vector<std::function<void()>>& jobs) {
    for (int job = 0; job < std::ssize(jobs); ++job) unfinished_.push_back(job);
    std::vector<std::jthread> threads;
    threads.reserve(jobs.size());
    for (int job = 0; job < std::ssize(jobs); ++job) {
      threads.emplace_back([&, job] {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return running_ == job; });
        lock.unlock();
        EXPECT_EQ(error_of(jobs[job]), "(nothing was thrown)");
        lock.lock();
        std::erase(unfinished_, job);
        if (!unfinished_.empty()) choose();
      });
    }
  }

  void pass() {
    std::unique_lock lock(mutex_);
    const int job = running_;
    if (dice_.one_in(3)) choose();
    changed_.wait(lock, [&] { return running_ == job; });
  }

 private:
  void choose() {
    running_ = unfinished_[dice_.between(0, static_cast<int>(unfinished_.size()) - 1)];
    changed_.notify_all();
  }

  Dice dice_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> unfinished_;
  int running_ = 0;
};

enum class Where { local_disk, network, other_host };

// One job's view of the folder. It passes the turn before each step.
class Host final : public ForwardingStore {
 public:
  Host(Turns& turns, Where where) : turns_(turns), where_(where) {
    watched_.on_access = [&turns](const WatchedFiles::Access&) { turns.pass(); };
  }

  PathKind kind(const std::string& path) override { return step().kind(path); }
  PathStatus examine(const std::string& path) override { return step().examine(path); }
  std::vector<std::string> list(const std::string& path) override { return step().list(path); }
  void remove(const std::string& path) override { step().remove(path); }
  void rename(const std::string& from, const std::string& to, bool replace) override {
    step().rename(from, to, replace);
  }
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return watched_.create(path, size);
  }
  // A watched file does not say that it is local.
  std::unique_ptr<File> open(const std::string& path) override {
    return where_ == Where::local_disk ? step().open(path) : watched_.open(path);
  }
  Mount mount_of(const std::string& /*path*/) override {
    return {where_ == Where::other_host ? "there" : "here"};
  }
  // The locks of the other host do not reach this one.
  Lock lock(const std::string& path, bool creates) override {
    Lock lock = step().lock(path, creates);
    return where_ == Where::other_host ? Lock{Lock::State::taken} : lock;
  }

 private:
  Store& step() {
    turns_.pass();
    return posix_store();
  }

  WatchedFiles watched_;
  Turns& turns_;
  Where where_;
};

using Job = std::function<void(Store&, const std::string& folder)>;

// A write starts while two others tidy up, each of them twice.
void race(const Job& write, const Job& tidy) {
  for (int seed = 0; seed < 600 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Scratch scratch;
    Turns turns(seed);
    const Where near = seed % 2 == 0 ? Where::local_disk : Where::network;
    Host writer(turns, near);
    Host first(turns, near);
    Host second(turns, seed % 4 == 3 ? Where::other_host : near);
    const auto tidy_twice = [&](Host& host) {
      tidy(host, scratch.path());
      tidy(host, scratch.path());
    };
    turns.run({[&] { write(writer, scratch.path()); }, [&] { tidy_twice(first); },
               [&] { tidy_twice(second); }});
    EXPECT_EQ(posix_store().list(scratch.path()), Names{});
  }
}

void expect_to_last(Store& files, const Names& paths) {
  for (int look = 0; look < 10; ++look) {
    for (const std::string& path : paths) ASSERT_NE(files.kind(path), PathKind::missing) << path;
  }
}

TEST(Tidying, SparesAWriteThatIsStarting) {
  race(
      [](Store& files, const std::string& folder) {
        HiddenFiles hidden(folder, 7);
        hidden.lock(files);
        files.create(hidden.path("tmp"), 0)->finish(false);
        expect_to_last(files, {hidden.path("tmp"), hidden.path("lock")});
        hidden.remove_all(files);
      },
      [](Store& files, const std::string& folder) {
        clear_ended_writes(all_formats(), files, folder, files.list(folder));
      });
}

TEST(Tidying, SparesAStepThatIsStarting) {
  race(
      [](Store& files, const std::string& folder) {
        Workspace workspace(folder, 7);
        workspace.claim(files);
        files.make_directories(workspace.path());
        expect_to_last(files, {workspace.path(), workspace.path() + ".lock"});
        workspace.release(files);
      },
      [](Store& files, const std::string& folder) { clear_leftovers(files, folder); });
}

TEST(Tidying, MakesNoLockAnewThatAStaleClientStillShows) {
  struct Stale final : ForwardingStore {
    PathKind kind(const std::string& /*path*/) override { return PathKind::file; }
  } stale;
  const Scratch scratch;
  const auto never = [] { return std::int64_t{0}; };
  EXPECT_FALSE(WriteLock(scratch.path("gone.lock")).take_over(stale, false, never));
  EXPECT_EQ(posix_store().list(scratch.path()), Names{});
}

TEST(Tidying, LetsManyWritersFillOneFolder) {
  constexpr int kWriters = 4;
  constexpr int kFilesEach = 100;
  const Scratch scratch;
  const auto path_of = [&](int number) { return scratch.path(std::to_string(number) + ".pt"); };
  const auto write_from = [&](int first) {
    for (int number = first; number < first + kFilesEach; ++number) {
      TorchWriter writer(path_of(number), {.sync = false});
      writer.add("number", number);
      writer.finish();
    }
  };
  std::array<std::future<void>, kWriters> writers;
  for (int writer = 0; writer < kWriters; ++writer)
    writers[writer] = std::async(std::launch::async, write_from, writer * kFilesEach);
  for (std::future<void>& writer : writers) writer.get();
  for (int number = 0; number < kWriters * kFilesEach; ++number)
    EXPECT_EQ(read(path_of(number)).as<Dict>().at("number"), Value(number));
  EXPECT_EQ(posix_store().list(scratch.path()).size(), kWriters * kFilesEach);
}

}  // namespace
}  // namespace shardwright::test
