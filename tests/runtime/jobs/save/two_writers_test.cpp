// Another job acts in the destination, at the worst moment of a write.
#include <fcntl.h>

#include <cstdio>
#include <filesystem>
#include <future>
#include <set>

#include "formats/common/publish/directory_lock.h"
#include "formats/common/publish/hidden_files.h"
#include "formats/store/paths.h"
#include "runtime/checkpointer/run.h"
#include "runtime/jobs/convert/convert.h"
#include "runtime/jobs/save/save.h"
#include "tests/runtime/checkpointer/steps.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class TwoWriters : public testing::Test {
 protected:
  void write(Store& through, const std::string& format, int mark, bool overwrite) const {
    const std::string source = scratch.path(std::to_string(mark) + ".safetensors");
    save({{"a", floats(Floats(6, mark))}, {"b", floats(Floats(6, mark))}}, source,
         {.overwrite = true, .sync = false});
    convert_checkpoint(through, source, destination,
                       {.output = {.format = format,
                                   .overwrite = overwrite,
                                   .sync = false,
                                   .threads = 1,
                                   .max_shard_size = 24}});
  }
  float mark() const { return floats_of(read(destination).as<Dict>().at("b"))[0]; }

  /// Has `files` call `intrude` once, before the first such action on a path with this part.
  void before(std::string_view action, std::string_view part, std::function<void()> intrude) {
    files.on_access = [=, has_come = false](const WatchedFiles::Access& access) mutable {
      if (access.action == action && access.path.find(part) != std::string::npos &&
          !std::exchange(has_come, true))
        intrude();
    };
  }
  /// Runs a job until it has ended, or is waiting for the caller's lock.
  void start(const std::function<void()>& job) {
    other = std::async(std::launch::async, job);
    other.wait_for(300ms);
  }

  // An `hf` overwrite that dies after it has moved the old index away.
  void die_while_moving() const {
    struct Dying final : ForwardingStore {
      void rename(const std::string& from, const std::string& to, bool replace) override {
        if (++renames > 1) throw IoError("killed");
        ForwardingStore::rename(from, to, replace);
      }
      int renames = 0;
    } dying;
    EXPECT_EQ(error_of([&] { write(dying, "hf", 9, true); }), "killed");
    EXPECT_THAT(error_of([&] { mark(); }), HasSubstr("interrupted"));
  }

  Scratch scratch;
  std::string destination = scratch.path("new/out");
  WatchedFiles files;
  std::future<void> other;
};

TEST_F(TwoWriters, ThatSaveOneStepLeaveOneOfThem) {
  Checkpointer(destination).save(5, marked(1));
  Dict state = marked(0);
  shardwright::Run run(files, destination, {});
  run.resume(state, {});
  Checkpointer rival(destination);
  rival.resume(state);
  before("open", "step_5/index.h5", [&] { start([&] { rival.save(5, marked(3)); }); });
  run.save(5, marked(2));
  other.get();
  EXPECT_THAT(names_in(destination), testing::ElementsAre("step_5", HasSubstr("aside")));
  EXPECT_EQ(resumed_mark(destination), 3);
}

TEST_F(TwoWriters, ThatOverwriteLeaveNoDataFileBehind) {
  write(posix_store(), "hdf5", 1, false);
  const std::size_t names = names_in(destination).size();
  before("rename", "", [&] { start([&] { write(posix_store(), "hdf5", 3, true); }); });
  write(files, "hdf5", 2, true);
  other.get();
  EXPECT_EQ(mark(), 3);
  EXPECT_EQ(names_in(destination).size(), names);
}

// Lets another job run from start to end just before one operation, unless that job would have to
// wait for the directory's lock.
class Interrupted final : public ForwardingStore {
 public:
  Interrupted(int operation, std::function<void()> other_job)
      : operations_left_(operation), other_job_(std::move(other_job)) {}

  Lock lock(const std::string& path, bool creates) override {
    Lock lock = ForwardingStore::lock(path, creates);
    if (HiddenFiles::owner_of(base_name(path)) == DirectoryLock::kId) directory_lock_ = lock.holder;
    return lock;
  }
  bool has_reached_operation() const { return operations_left_ < 0; }

 private:
  Store& behind(const std::string& /*path*/) override {
    if (operations_left_-- == 0 && directory_lock_.expired()) other_job_();
    return posix_store();
  }

  std::atomic<int> operations_left_;
  std::function<void()> other_job_;
  std::weak_ptr<void> directory_lock_;
};

TEST_F(TwoWriters, BothSucceedWheneverOneOvertakesTheOther) {
  for (const std::string format : {"hdf5", "dcp", "hf", "torch-sharded", "safetensors"}) {
    int overtakings = 0;
    for (int operation = 0; !HasFailure(); ++operation) {
      SCOPED_TRACE(testing::Message() << format << ", before operation " << operation);
      std::filesystem::remove_all(scratch.path("new"));
      write(posix_store(), format, 1, false);
      const auto count_files = [&] {
        return std::distance(std::filesystem::recursive_directory_iterator(scratch.path("new")),
                             {});
      };
      const std::ptrdiff_t files_of_one = count_files();
      Interrupted interrupted(operation, [&] {
        write(posix_store(), format, 3, true);
        ++overtakings;
      });
      EXPECT_EQ(error_of([&] { write(interrupted, format, 2, true); }), "(nothing was thrown)");
      const Dict state = read(destination).as<Dict>();
      EXPECT_THAT(mark(), testing::AnyOf(2, 3));
      EXPECT_EQ(floats_of(state.at("a")), floats_of(state.at("b")));
      EXPECT_EQ(count_files(), files_of_one);
      if (!interrupted.has_reached_operation()) break;
    }
    EXPECT_GT(overtakings, 10);
  }
}

// Model folders whose every file shows which save it is from.
class ReplacedModels : public TwoWriters {
 protected:
  static std::string settings(int mark) { return "{\"mark\": " + std::to_string(mark) + "}"; }
  static ConvertOptions as(const std::string& format) {
    return {.output = SaveOptions{.format = format,
                                  .overwrite = true,
                                  .sync = false,
                                  .threads = 1,
                                  .max_shard_size = 24},
            .shards = format == "hf" ? 0 : 2};
  }
  std::string make_model(const std::string& format, int mark, const Names& assets) const {
    const std::string name = format + std::to_string(mark);
    const std::string source = scratch.path(name + ".safetensors");
    save({{"a", floats(Floats(6, mark))}, {"b", floats(Floats(6, mark))}}, source, {.sync = false});
    convert(source, scratch.path(name), as(format));
    for (const std::string& asset : assets) scratch.write(name + "/" + asset, settings(mark));
    return scratch.path(name);
  }
};

TEST_F(ReplacedModels, AConversionNeverMixesTwoSavesOfItsSource) {
  namespace fs = std::filesystem;
  const Names assets{"config.json", "tokenizer_config.json"};
  const std::string source = scratch.path("source");
  const std::string next = scratch.path("next");
  for (const std::string format : {"dcp", "hf", "torch-sharded"}) {
    // A set of ranks' files has no index to tell which files beside it are its own.
    const Names own_assets = format == "torch-sharded" ? Names() : assets;
    const std::array saves{make_model(format, 1, own_assets), make_model(format, 2, own_assets)};
    std::set<float> outcomes;
    for (int operation = 0; !HasFailure(); ++operation) {
      SCOPED_TRACE(testing::Message() << format << ", before operation " << operation);
      for (const std::string& folder : {source, next, destination}) fs::remove_all(folder);
      fs::copy(saves[0], source);
      fs::copy(saves[1], next);
      // In one step, since the engine's other threads go on meanwhile.
      Interrupted interrupted(operation, [&] {
        renameat2(AT_FDCWD, next.c_str(), AT_FDCWD, source.c_str(), RENAME_EXCHANGE);
      });
      try {
        convert_checkpoint(interrupted, source, destination, as("hf"));
        outcomes.insert(mark());
        EXPECT_EQ(floats_of(read(destination).as<Dict>().at("b"))[0], mark());
        for (const std::string& asset : own_assets) {
          const auto file = posix_store().open(destination + "/" + asset);
          EXPECT_EQ(file->read_string(0, file->size()), settings(static_cast<int>(mark())));
        }
      } catch (const IoError& error) {
        EXPECT_THAT(error.what(), HasSubstr("changed while it was being read"));
        outcomes.insert(0);
      }
      if (!interrupted.has_reached_operation()) break;
    }
    EXPECT_THAT(outcomes, testing::ElementsAre(0, 1, 2)) << format;
  }
}

TEST_F(ReplacedModels, AnotherModelsTokenizerThatComesMeanwhileIsRefused) {
  const std::string ours = make_model("hf", 1, {"config.json", "tokenizer_config.json"});
  const std::string theirs =
      make_model("hf", 2, {"config.json", "tokenizer_config.json", "special_tokens_map.json"});
  before("create", ".new/", [&] { convert(theirs, destination, as("hf")); });
  EXPECT_THAT(error_of<UsageError>([&] { convert_checkpoint(files, ours, destination, as("hf")); }),
              HasSubstr("special_tokens_map.json"));
  EXPECT_EQ(mark(), 2);
}

TEST_F(TwoWriters, NeverBothFillOneNewDirectory) {
  int count = 0;
  for (const std::string format : {"hdf5", "dcp", "hf", "torch-sharded"}) {
    SCOPED_TRACE(format);
    destination = scratch.path(format);
    const int theirs = ++count;
    before("create", "shard-", [&] { write(posix_store(), format, theirs, true); });
    EXPECT_THAT(error_of<UsageError>([&] { write(files, "hdf5", 10 + theirs, false); }),
                HasSubstr(format == "hdf5" ? "already exists" : "another format"));
    EXPECT_EQ(mark(), theirs);
  }
}

TEST_F(TwoWriters, AUsersFileThatComesMeanwhileIsNoRival) {
  before("create", "shard-", [&] { save({{"seed", 1}}, destination + "/rng.pt"); });
  write(files, "hdf5", 1, false);
  EXPECT_EQ(mark(), 1);
  EXPECT_TRUE(std::filesystem::exists(destination + "/rng.pt"));
}

TEST_F(TwoWriters, OneThatDiesWhileMovingDoesNotFailTheOther) {
  write(posix_store(), "hf", 1, false);
  before("create", ".new/", [&] { die_while_moving(); });
  write(files, "hf", 2, true);
  EXPECT_EQ(mark(), 2);
}

TEST_F(TwoWriters, OneThatIsSlowToTidyUpDoesNotFailTheOther) {
  write(posix_store(), "hf", 1, false);
  die_while_moving();
  std::vector<Lock> held;
  for (const std::string& name : names_in(destination)) {
    if (name.ends_with(".lock"))
      held.push_back(files.lock(destination + "/" + name, /*creates=*/false));
  }
  ASSERT_EQ(held.size(), 1);
  write(files, "hf", 2, true);
  EXPECT_EQ(mark(), 2);
}

TEST_F(TwoWriters, OneThatFailsMayRemoveTheDirectoriesThatItMade) {
  before("create", ".lock", [&] { std::filesystem::remove_all(scratch.path("new")); });
  write(files, "safetensors", 1, false);
  EXPECT_EQ(mark(), 1);
}

}  // namespace
}  // namespace shardwright::test
