// A write that succeeds, fails or is killed changes no file that is not the checkpoint's.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <future>
#include <map>

#include "formats/common/publish/replacement.h"
#include "formats/registry/registry.h"
#include "formats/store/forwarding_store.h"
#include "runtime/jobs/convert/convert.h"
#include "runtime/jobs/save/save.h"
#include "tests/runtime/states.h"
#include "tests/support/dice.h"

namespace shardwright::test {
namespace {

namespace fs = std::filesystem;
using testing::AnyOf;
using testing::HasSubstr;

// Fails one change to the disk. If that is a kill, so does every later one, and nothing is tidied.
class StoppingDisk final : public ForwardingStore {
 public:
  explicit StoppingDisk(int failing = -1, bool is_kill = false)
      : failing_(failing), is_kill_(is_kill) {}
  bool has_stopped() const { return changes_ > failing_; }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return change().create(path, size);
  }
  std::unique_ptr<OutputFile> reopen(const std::string& path) override {
    return change().reopen(path);
  }
  void make_directories(const std::string& path) override {
    if (!fs::exists(path)) change().make_directories(path);
  }
  void rename(const std::string& from, const std::string& to, bool replace) override {
    change().rename(from, to, replace);
  }
  void remove(const std::string& path) override { change().remove(path); }
  void sync_directory(const std::string& /*path*/) override { change(); }

 private:
  Store& change() {
    const int number = changes_++;
    if (number == failing_ || (is_kill_ && number > failing_)) throw IoError("stopped");
    return posix_store();
  }

  int failing_;
  bool is_kill_;
  std::atomic<int> changes_ = 0;
};

// A file's identity, mode and bytes.
std::string fingerprint_of(const std::string& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return "missing";
  return std::to_string(status.st_ino) + " " + std::to_string(status.st_mode) + " " +
         (S_ISREG(status.st_mode) ? read_file(path) : "");
}

struct Overwriting {
  std::string old_format;
  std::string new_format;
};

class Neighbours : public testing::TestWithParam<Overwriting> {
 protected:
  static constexpr int kOldShards = 3;
  static constexpr int kNewShards = 2;

  void SetUp() override {
    for (const int version : {1, 2}) {
      const auto tensor = [&] { return floats(Floats(6, static_cast<float>(version))); };
      fs::create_directory(sources_.path(std::to_string(version)));
      sources_.write(std::to_string(version) + "/config.json",
                     R"({"model_type": "v)" + std::to_string(version) + "\"}");
      save({{"a", tensor()}, {"b", tensor()}, {"c", tensor()}}, source(version), {.sync = false});
    }
  }

  std::string source(int version) const {
    return sources_.path(std::to_string(version) + "/model.safetensors");
  }
  static bool is_one_file() {
    const std::string& format = GetParam().new_format;
    return format == "torch" || format == "torch-legacy" || format == "safetensors" ||
           format == "h5";
  }
  static std::string destination(const Scratch& scratch) {
    return scratch.path(is_one_file() ? "out/weights" : "out");
  }

  void write(Store&& files, const Scratch& scratch, int version) const {
    write(files, scratch, version);
  }
  void write(Store& files, const Scratch& scratch, int version) const {
    const SaveOptions output{.format = version == 1 ? GetParam().old_format : GetParam().new_format,
                             .overwrite = true,
                             .sync = false,
                             .threads = 1,
                             .max_shard_size = version == 1 ? 24 : 48};
    convert_checkpoint(files, source(version), destination(scratch),
                       {.output = output, .shards = version == 1 ? kOldShards : kNewShards});
  }

  // Names that look like parts of some checkpoint, though no index lists them.
  static std::map<std::string, std::string> add_neighbours(const Scratch& scratch, Dice& dice) {
    fs::create_directory(scratch.path("out/samples"));
    fs::create_symlink("nowhere", scratch.path("out/link"));
    Names names{"beside.txt", "out/README.md", "out/samples/1.png", "out/.gitignore"};
    Names lookalikes{"out/model-00007-of-00009.safetensors", "out/optimizer.pt", "out/x.tmp",
                     "out/.shardwright-notes.tmp", "out/shard-00000-0123456789abcdef.h5"};
    if (GetParam().old_format != "torch-sharded" && GetParam().new_format != "torch-sharded")
      lookalikes.insert(lookalikes.end(),
                        {"out/lora_rank8.pt", "out/rank_5.pt", "out/__9_0.distcp"});
    for (const std::string& name : lookalikes) {
      if (!dice.one_in(3)) names.push_back(name);
    }
    for (const std::string& name : names) scratch.write(name, name);
    names.insert(names.end(), {"out", "out/samples", "out/link"});
    std::map<std::string, std::string> fingerprints;
    for (const std::string& name : names) fingerprints[name] = fingerprint_of(scratch.path(name));
    return fingerprints;
  }

  // 1 or 2, if all of the checkpoint is of that version.
  static int version_in(const Scratch& scratch) {
    const Value state = read(destination(scratch), {.threads = 1});
    const float version = floats_of(state.as<Dict>().at("a"))[0];
    for (const char* name : {"a", "b", "c"})
      EXPECT_EQ(floats_of(state.as<Dict>().at(name)), Floats(6, version)) << name;
    if (GetParam().old_format == "hf" && GetParam().new_format == "hf") {
      EXPECT_THAT(read_file(scratch.path("out/config.json")),
                  HasSubstr(version == 1 ? "v1" : "v2"));
    }
    return static_cast<int>(version);
  }

  // Does to a copy what the error advises.
  static void expect_advice_to_work(const Scratch& scratch, const std::string& advice) {
    const Scratch copy;
    fs::copy(scratch.path("out"), copy.path("out"),
             fs::copy_options::recursive | fs::copy_options::copy_symlinks);
    fs::path staging;
    for (const std::string& name : posix_store().list(copy.path("out"))) {
      if (advice.find('"' + name + '"') != std::string::npos) fs::remove(copy.path("out/" + name));
      if (advice.find("/" + name + " into") != std::string::npos)
        staging = copy.path("out/" + name);
    }
    for (const std::string& name : posix_store().list(staging))
      fs::rename(staging / name, copy.path("out/" + name));
    EXPECT_EQ(version_in(copy), 2);
  }

  static std::size_t count_files(const Scratch& scratch) {
    return std::distance(fs::recursive_directory_iterator(scratch.path()), {});
  }

 private:
  Scratch sources_;
};

TEST_P(Neighbours, StayAsTheyAreWhereverAWriteStops) {
  std::size_t files_of_checkpoint = 0;
  {
    const Scratch scratch;
    write(StoppingDisk(), scratch, 1);
    write(StoppingDisk(), scratch, 2);
    files_of_checkpoint = count_files(scratch) - 1;
  }
  Dice dice(12);
  for (const bool is_kill : {false, true}) {
    bool has_stopped = true;
    for (int change = 0; has_stopped; ++change) {
      SCOPED_TRACE(testing::Message() << (is_kill ? "killed at " : "failing at ") << change);
      const Scratch scratch;
      write(StoppingDisk(), scratch, 1);
      const auto neighbours = add_neighbours(scratch, dice);
      const auto expect_untouched = [&] {
        for (const auto& [name, fingerprint] : neighbours)
          EXPECT_EQ(fingerprint_of(scratch.path(name)), fingerprint) << name;
      };

      StoppingDisk disk(change, is_kill);
      const bool has_failed = error_of<IoError>([&] { write(disk, scratch, 2); }) == "stopped";
      has_stopped = disk.has_stopped();
      expect_untouched();
      try {
        EXPECT_THAT(version_in(scratch), AnyOf(has_failed ? 1 : 2, 2));
      } catch (const FormatError& error) {
        ASSERT_TRUE(is_kill && has_failed) << error.what();
        ASSERT_THAT(error.what(), HasSubstr("To recover"));
        expect_advice_to_work(scratch, error.what());
        clear_ended_writes(all_formats(), posix_store(), scratch.path("out"),
                           posix_store().list(scratch.path("out")));
        EXPECT_EQ(version_in(scratch), 1);
      }

      write(StoppingDisk(), scratch, 2);
      EXPECT_EQ(version_in(scratch), 2);
      expect_untouched();
      EXPECT_EQ(count_files(scratch), neighbours.size() + files_of_checkpoint);
      EXPECT_TRUE(has_stopped || change > 3);
    }
  }
}

// From now on, the calling thread's renames fail with `error` if they have flags, as on NFS.
bool refuse_rename_flags(std::uint32_t error) {
  std::array<sock_filter, 4> program{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                      {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_renameat2},
                                      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | error},
                                      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog filter{program.size(), program.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

TEST_P(Neighbours, OverwritingNeedsNoRenameFlags) {
  for (const std::uint32_t error : {EINVAL, ENOTSUP}) {
    const Scratch scratch;
    const auto write_twice = [&] {
      if (!refuse_rename_flags(error)) return false;
      write(posix_store(), scratch, 1);
      write(posix_store(), scratch, 2);
      return true;
    };
    if (!std::async(std::launch::async, write_twice).get()) GTEST_SKIP() << "no seccomp here";
    EXPECT_EQ(version_in(scratch), 2);
  }
}

INSTANTIATE_TEST_SUITE_P(, Neighbours,
                         testing::ValuesIn(std::vector<Overwriting>{
                             {"hdf5", "hdf5"},
                             {"h5", "h5"},
                             {"torch", "torch"},
                             {"torch-legacy", "torch-legacy"},
                             {"safetensors", "safetensors"},
                             {"dcp", "dcp"},
                             {"hf", "hf"},
                             {"torch-sharded", "torch-sharded"},
                             {"hdf5", "dcp"},
                             {"torch-sharded", "hf"}}),
                         [](const auto& info) {
                           std::string name =
                               info.param.old_format + "_by_" + info.param.new_format;
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

TEST(Leftovers, OfAWriteThatStillRunsAreSpared) {
  const Scratch scratch;
  TorchWriter running(scratch.path("slow.pt"));
  running.add("w", floats({1}));
  save({{"w", floats({2})}}, scratch.path("quick.pt"), {.sync = false});
  running.finish();
  EXPECT_EQ(floats_of(read(scratch.path("slow.pt")).as<Dict>().at("w")), Floats{1});
  EXPECT_EQ(posix_store().list(scratch.path()), (Names{"quick.pt", "slow.pt"}));
}

TEST(Leftovers, NeverIncludeADirectoryThatMayHoldAUsersFiles) {
  const Scratch scratch;
  fs::create_directory(scratch.path(".shardwright-0123456789abcdef.tmp"));
  const std::string stranded = scratch.write(".shardwright-0123456789abcdef.tmp/notes", "mine");
  fs::create_directory_symlink(".shardwright-0123456789abcdef.tmp",
                               scratch.path(".shardwright-0123456789abcdef.new"));
  save({{"w", floats({2})}}, scratch.path("a.pt"), {.sync = false});
  EXPECT_EQ(read_file(stranded), "mine");
}

}  // namespace
}  // namespace shardwright::test
