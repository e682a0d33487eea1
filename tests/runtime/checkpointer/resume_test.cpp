#include <fstream>

#include "formats/native/native.h"
#include "runtime/checkpointer/run.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "tests/runtime/checkpointer/steps.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using testing::HasSubstr;

class Resuming : public WithCheckpoints {
 protected:
  void save_two_steps() const {
    Checkpointer run(folder);
    run.save(10, marked(10));
    run.save(20, marked(20));
  }
  static void put(const std::filesystem::path& path, const std::string& bytes = "anything") {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << bytes;
  }

  const std::string folder = new_path();
  Dict state = marked(0);
};

TEST_F(Resuming, AnErrorThatPassesCostsNoStep) {
  save_two_steps();
  for (const char* file : {"step_20/index.h5", "step_20/shard-"}) {
    for (const bool is_read : {false, true}) {
      WatchedFiles files;
      // Opening an index is tried in several ways before the load gives up.
      std::atomic<int> failures_left = std::string_view(file).ends_with("h5") ? 3 : 1;
      files.on_access = [&](const WatchedFiles::Access& access) {
        if (access.fetches() == is_read && access.path.find(file) != std::string::npos &&
            failures_left-- > 0)
          throw IoError("Stale file handle");
      };
      state = marked(0);
      EXPECT_THAT(shardwright::Run(files, folder, {}).resume(state, {}).passed_over,
                  testing::IsEmpty());
      EXPECT_LT(failures_left, 0) << file;
      EXPECT_EQ(mark_of(state), 20) << file;
    }
  }
}

TEST_F(Resuming, AnErrorThatLastsIsRaisedAndNoOlderStepIsTaken) {
  save_two_steps();
  WatchedFiles files;
  files.on_access = [](const WatchedFiles::Access& access) {
    if (access.path.find("step_20/shard-") != std::string::npos) throw IoError("Permission denied");
  };
  EXPECT_THAT(error_of<IoError>([&] { shardwright::Run(files, folder, {}).resume(state, {}); }),
              testing::AllOf(HasSubstr("step 20"), HasSubstr("Permission denied")));
  EXPECT_EQ(resumed_mark(folder), 20);
}

TEST_F(Resuming, ADataFileThatIsGoneIsDamage) {
  save_two_steps();
  std::filesystem::remove(folder + "/step_20/" + names_in(folder + "/step_20").back());
  EXPECT_EQ(resumed_mark(folder), 10);
}

TEST_F(Resuming, AStepOfANewerReleaseIsNoDamage) {
  save_two_steps();
  const std::string index = folder + "/step_20/index.h5";
  const std::string tables = read_native_tables(*posix_store().open(index)).value_or("");
  std::string newer = tables.substr(0, tables.size() - sizeof(std::uint32_t));
  newer[0] = 99;
  newer += encode_fixed(crc32_of(bytes_of(newer)));
  std::string bytes = read_file(index);
  put(index, bytes.replace(bytes.find(tables), tables.size(), newer));
  EXPECT_THAT(error_of<FormatError>([&] { resumed_mark(folder); }), HasSubstr("newer Shardwright"));
}

TEST_F(Resuming, AnotherToolsStepIsPassedOverOnlyIfItIsDamaged) {
  save_two_steps();
  put(folder + "/step_30/state.msgpack");
  EXPECT_THAT(error_of<FormatError>([&] { resumed_mark(folder); }), HasSubstr("step 30"));
  std::filesystem::remove_all(folder + "/step_30");
  save(marked(30), folder + "/step_30", {.format = "dcp"});
  EXPECT_EQ(resumed_mark(folder), 30);
  std::filesystem::remove(folder + "/step_30/.metadata");
  EXPECT_EQ(resumed_mark(folder), 20);
}

TEST_F(Resuming, AFolderWithCheckpointsIsNoFirstStart) {
  const std::string weights = read_file(saved(marked(5), ".pt"));
  for (const std::string name :
       {"step-1000/__0_0.distcp", "checkpoint-1000/model.safetensors", "1000/_CHECKPOINT_METADATA",
        "global_step1000/mp_rank_00_model_states.pt", "iter_0001000/mp_rank_00/model_optim_rng.pt",
        "last.ckpt", "epoch=3.pt", "net.pth", "model_best.pth.tar", "checkpoint_1000", "weights",
        "lightning_logs/version_0/checkpoints/epoch=0-step=9.ckpt", "checkpoints/a.pt",
        "__0_0.distcp", "mp_rank_00/model_optim_rng.pt", "best/index.h5", "step_100.pt",
        "model.safetensors"}) {
    const std::string run = new_path();
    put(run + "/" + name, weights);
    EXPECT_THAT(error_of<UsageError>([&] { resumed_mark(run); }),
                HasSubstr(name.substr(0, name.find('/'))));
  }
  EXPECT_THAT(error_of<UsageError>([&] { resumed_mark(saved(marked(5), ".pt")); }),
              HasSubstr("init_from"));
  std::filesystem::create_symlink(new_path(), folder);
  EXPECT_THAT(error_of<IoError>([&] { resumed_mark(folder); }), HasSubstr("link"));
}

TEST_F(Resuming, AFrameworksNewestFinishedStepIsTakenUntilTheRunHasItsOwn) {
  save(marked(5), folder + "/step-500", {.format = "dcp"});
  save(marked(9), folder + "/step-1000", {.format = "dcp"});
  put(folder + "/step-1500/__0_0.distcp");
  const Resumption resumption = Checkpointer(folder).resume(state);
  EXPECT_EQ(resumption.step, 1000);
  EXPECT_THAT(resumption.report.warnings, ElementsAre(HasSubstr("step-1500")));
  EXPECT_EQ(resumed_mark(folder), 9);
  EXPECT_EQ(resumed_mark(folder, {.init_from = saved(marked(1))}), 9);
  EXPECT_EQ(resumed_mark(folder, {.init_from = folder + "/step-500"}), 5);
  EXPECT_EQ(resumed_mark(folder, {.step = 500}), 5);
  EXPECT_THROW(resumed_mark(folder, {.step = 1500}), UsageError);

  // A finished step that is damaged is no reason to go back, or to start afresh.
  put(folder + "/step-1500/.metadata");
  EXPECT_THROW(resumed_mark(folder), FormatError);

  Checkpointer(folder, {.keep = 1}).save(1200, marked(12));
  EXPECT_EQ(resumed_mark(folder), 12);
  EXPECT_THAT(Checkpointer(folder).resume(state).report.warnings,
              ElementsAre(HasSubstr("step-1500")));
  EXPECT_EQ(resumed_mark(folder, {.step = 1000}), 9);
}

TEST_F(Resuming, TheStepsOfTwoFrameworksAreNotCompared) {
  save(marked(5), folder + "/step-500", {.format = "dcp"});
  put(folder + "/checkpoint-900/trainer_state.json");
  EXPECT_THROW(resumed_mark(folder), UsageError);
}

TEST_F(Resuming, LogsSettingsAndDataAreAFirstStart) {
  for (const char* name :
       {"train.log", "config.yaml", "config.json", "events.out.tfevents.17.host.4.0", "nohup.out",
        "tb/version_0/events.out.tfevents.17.host.4.0", "lightning_logs/version_0/hparams.yaml",
        "samples/step_100.png", "eval/step-100/results.json", "wandb/latest-run/run-x1.wandb",
        "tokenizer.model", "train.bin", "args.pkl", "code.zip", "README", ".hydra/config.yaml",
        ".saving-0123456789abcdef/index.h5"})
    put(folder + "/" + name);
  std::filesystem::create_directories(folder + "/checkpoints");
  put(folder + "/data/train.pt", read_file(saved(marked(5), ".pt")));
  put(folder + "/training_args.bin", read_file(saved({{"lr", 0.1}}, ".pt")));
  put(folder + "/args.pt", read_file(saved({{"lr", 0.1}}, ".pt")));
  EXPECT_EQ(Checkpointer(folder).resume(state).step, std::nullopt);
}

TEST_F(Resuming, InitFromSettlesItOnlyByNamingWhatIsThere) {
  save(marked(1), folder + "/pretrained.pt");
  EXPECT_EQ(resumed_mark(folder, {.init_from = folder + "/pretrained.pt"}), 1);
  save(marked(5), folder + "/checkpoint-500", {.format = "dcp"});
  save(marked(9), folder + "/checkpoint-900", {.format = "dcp"});
  for (const std::string& other : {folder + "/pretrained.pt", saved(marked(1))})
    EXPECT_THROW(resumed_mark(folder, {.init_from = other}), UsageError);
  EXPECT_EQ(resumed_mark(folder, {.init_from = folder + "/checkpoint-900"}), 9);
}

TEST_F(Resuming, OtherToolsStepsAreNeverPruned) {
  save(marked(1), folder + "/step-1", {.format = "dcp"});
  save(marked(2), folder + "/step_2/index.h5", {.format = "h5"});
  save(marked(3), folder + "/step_3", {.format = "hf"});
  save(marked(100), folder + "/step_100", {.format = "dcp"});
  Checkpointer run(folder, {.keep = 1});
  EXPECT_EQ(run.resume(state).step, 100);
  for (const int step : {200, 300}) run.save(step, marked(step));
  EXPECT_EQ(names_in(folder), (Names{"step-1", "step_100", "step_2", "step_3", "step_300"}));
  for (const int step : {2, 3, 100}) EXPECT_EQ(resumed_mark(folder, {.step = step}), step);
}

}  // namespace
}  // namespace shardwright::test
