#include "runtime/jobs/load/load.h"
#include "formats/store/forwarding_store.h"

#include <atomic>
#include <filesystem>
#include <fstream>

#include "tests/runtime/states.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using LoadNames = WithCheckpoints;
using LoadTensors = WithCheckpoints;
using LoadValues = WithCheckpoints;

/// Reads local files, and counts the bytes.
class CountingFileSystem final : public ForwardingStore {
 public:
  std::atomic<std::int64_t> bytes_read = 0;

  std::unique_ptr<File> open(const std::string& path) override {
    return std::make_unique<Counted>(posix_store().open(path), bytes_read);
  }
  std::unique_ptr<OutputFile> create(const std::string&, std::int64_t) override { refuse(); }
  std::unique_ptr<OutputFile> reopen(const std::string&) override { refuse(); }
  void make_directories(const std::string&) override { refuse(); }
  void rename(const std::string&, const std::string&, bool) override { refuse(); }
  void remove(const std::string&) override { refuse(); }
  void sync_directory(const std::string&) override { refuse(); }

 private:
  struct Counted final : File {
    Counted(std::unique_ptr<File> file, std::atomic<std::int64_t>& count)
        : file(std::move(file)), count(count) {}
    const std::string& path() const override { return file->path(); }
    std::int64_t size() const override { return file->size(); }
    std::uint64_t version() const override { return file->version(); }
    void read(std::int64_t offset, std::span<std::byte> bytes) const override {
      count += std::ssize(bytes);
      file->read(offset, bytes);
    }
    std::unique_ptr<File> file;
    std::atomic<std::int64_t>& count;
  };
  [[noreturn]] static void refuse() { throw IoError("a load must not write"); }
};

TEST_F(LoadNames, MatchThroughWrappersInBothDirections) {
  const std::vector<std::pair<std::string, std::string>> pairs{
      {"model._orig_mod.fc.w", "model.fc.w"},
      {"_orig_mod.module.w", "w"},
      {"module._orig_mod.w", "w"},
      {"module.module.w", "w"},
      {"_orig_mod.module.0.w", "module.0.w"},
      {"layers.0._fsdp_wrapped_module._checkpoint_wrapped_module.w", "module.layers.0.w"}};
  for (auto [in_file, in_target] : pairs) {
    for (int direction = 0; direction < 2; ++direction, std::swap(in_file, in_target)) {
      const std::string path = saved({{in_file, floats({1})}, {"head.w", floats({2})}});
      const auto target = module_of({{in_target, 0}, {"head.w", 0}});
      EXPECT_THROW(load(*target, path, with_policy("wrappers: exact")), MismatchError);
      const LoadReport report = load(*target, path);
      EXPECT_EQ(floats_of(target->tensor(in_target)), Floats{1}) << in_file;
      EXPECT_EQ(floats_of(target->tensor("head.w")), Floats{2});
      ASSERT_EQ(report.through_wrappers.size(), 1);
      EXPECT_EQ(report.through_wrappers[0].name, in_target);
      EXPECT_EQ(report.through_wrappers[0].saved_name, in_file);
    }
  }
}

TEST_F(LoadNames, AChildReallyNamedModuleKeepsItsOwn) {
  const auto source = module_of({{"w", 1}, {"module.w", 2}, {"n_averaged", 3}});
  for (const bool wrapped : {false, true}) {
    const auto target = module_of({{"w", 0}, {"module.w", 0}, {"n_averaged", 0}});
    const LoadReport report =
        load(*target,
             saved(wrapped ? DataParallel(source, Group()).state_dict() : source->state_dict()));
    EXPECT_EQ(floats_of(target->tensor("w")), Floats{1});
    EXPECT_EQ(floats_of(target->tensor("module.w")), Floats{2});
    EXPECT_EQ(floats_of(target->tensor("n_averaged")), Floats{3});
    EXPECT_EQ(report.through_wrappers.size(), wrapped ? 3 : 0);
  }
}

TEST_F(LoadNames, TwoCandidatesAreNeverGuessedBetween) {
  const std::string path = saved({{"module.w", floats({1})}, {"module.module.w", floats({2})}});
  EXPECT_THROW(load(*module_of({{"w", 0}}), path, with_policy("unexpected: ignore")),
               MismatchError);
}

TEST_F(LoadNames, TwoPathsWithOneNameAreAnError) {
  const Dict doubled{{"a.b", floats({1})}, {"a", Dict{{"b", floats({2})}}}};
  Dict target{{"a.b", floats({0})}};
  EXPECT_THAT(error_of([&] { load(target, saved(doubled)); }), HasSubstr("a.b"));
  EXPECT_EQ(floats_of(target.at("a.b")), Floats{0});
  EXPECT_THAT(error_of([&] { load(Value(doubled).as<Dict>(), saved(target)); }),
              HasSubstr("twice"));
}

TEST_F(LoadNames, RenamesChain) {
  Dict target{{"c.w", floats({0})}};
  const LoadReport report = load(target, saved({{"a.w", floats({1})}}), with_policy(R"(rules:
  - rename: {from: "a.*", to: "b.*"}
  - rename: {from: "b.*", to: "c.*"})"));
  EXPECT_EQ(floats_of(target.at("c.w")), Floats{1});
  ASSERT_EQ(report.through_rules.size(), 1);
  EXPECT_EQ(report.through_rules[0].saved_name, "a.w");
}

TEST_F(LoadNames, AWrongRenameReadsNoPayloadAndChangesNothing) {
  constexpr std::int64_t kElements = 1 << 18;
  const Tensor ones = floats(Floats(kElements, 1));
  for (const char* extension : {"", ".safetensors"}) {
    const std::string path =
        saved({{"fits", ones}, {"conv.0.weight", ones.clone()}, {"step", 7}}, extension);
    Dict target{{"fits", Tensor::zeros({kElements})},
                {"conv.0.weight", Tensor::zeros({kElements})},
                {"step", 0}};
    CountingFileSystem files;
    const LoadOptions wrong =
        with_policy("rules:\n  - rename: {regex: 'conv\\.(\\d)', to: 'conv$1'}");
    EXPECT_THAT(
        error_of<MismatchError>([&] { load_target(files, {&target}, path, wrong); }),
        AllOf(HasSubstr("conv.0.weight"), HasSubstr("conv0.weight"), HasSubstr("rules.yaml:2")));
    EXPECT_LT(files.bytes_read, ones.nbytes() / 16);
    EXPECT_TRUE(floats_of(target.at("fits")) == Floats(kElements, 0));
    EXPECT_EQ(target.at("step"), Value(0));

    load_target(files, {&target}, path, {});
    EXPECT_GE(files.bytes_read, 2 * ones.nbytes());
  }
}

TEST_F(LoadNames, OneReportHasEveryKindOfMismatch) {
  Dict target{{"absent", floats({0})}, {"shape", floats({0})}, {"kind", floats({0})}};
  const std::string path = saved({{"extra", floats({1})}, {"shape", floats({1, 2})}, {"kind", 3}});
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, path); }),
              AllOf(HasSubstr(path), HasSubstr("absent"), HasSubstr("extra"),
                    HasSubstr("float32 [2]"), HasSubstr("kind")));
}

TEST_F(LoadNames, ThePolicyMayAllowMissingAndUnexpectedOnes) {
  const std::string path = saved({{"w", floats({1})}, {"old", floats({2})}});
  const auto target = module_of({{"w", 0}, {"head.w", 5}});
  EXPECT_THROW(load(*target, path, with_policy("{missing: [other], unexpected: warn}")),
               MismatchError);
  const LoadReport report =
      load(*target, path, with_policy("{missing: [head.*], unexpected: warn}"));
  EXPECT_EQ(report.missing, Names{"head.w"});
  EXPECT_EQ(report.unexpected, Names{"old"});
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("old")));
  EXPECT_EQ(floats_of(target->tensor("head.w")), Floats{5});
}

TEST_F(LoadNames, WhatLiesBesideTheTargetIsReportedAndWhatLiesInsideIsAnError) {
  const std::string path = saved({{"model", module_of({{"w", 1}, {"v", 2}})},
                                  {"optimizer", Dict{{"m", floats({3})}}},
                                  {"epoch", 4}});
  Dict whole{{"model", module_of({{"w", 0}, {"v", 0}})}};
  EXPECT_EQ(load(whole, path).unused, (Names{"optimizer.m", "epoch"}));
  Dict part{{"model", module_of({{"w", 0}})}};
  EXPECT_THAT(error_of<MismatchError>([&] { load(part, path); }), HasSubstr("model.v"));
}

TEST_F(LoadNames, AModelUnderTheKeyModuleAnswersOnlyForThatKey) {
  const std::string path =
      saved({{"module", module_of({{"w", 1}, {"v", 2}})}, {"optimizer", Dict{{"m", floats({3})}}}});
  Dict whole{{"module", module_of({{"w", 0}, {"v", 0}})}};
  EXPECT_EQ(load(whole, path).unused, Names{"optimizer.m"});
  Dict part{{"module", module_of({{"w", 0}})}};
  EXPECT_THROW(load(part, path), MismatchError);
  EXPECT_THROW(load(part, saved(module_of({{"w", 1}, {"v", 2}})->state_dict())), MismatchError);
}

TEST_F(LoadNames, TheEmptyNameIsANameLikeAnyOther) {
  const std::string path = saved({{"", floats({1})}, {"w", floats({2})}});
  Dict target{{"w", floats({0})}};
  EXPECT_THROW(load(target, path), MismatchError);
  target[""] = floats({0});
  load(target, path);
  EXPECT_EQ(floats_of(target.at("")), Floats{1});
}

TEST_F(LoadTensors, EmptyBuffersTakeTheSavedShape) {
  for (const bool wrap_file : {false, true}) {
    for (const bool wrap_target : {false, true}) {
      const std::string prefix = wrap_file ? "module." : "";
      const auto coder = std::make_shared<Module>();
      const Tensor offset = coder->register_buffer("_offset", Tensor());
      coder->register_buffer("_quantized_cdf", Tensor::empty({0}, DType::int32));
      DataParallel wrapper(coder, Group());
      const LoadReport report =
          load(wrap_target ? wrapper : *coder,
               saved({{prefix + "_offset", floats(Floats(192, 3))},
                      {prefix + "_quantized_cdf", Tensor::zeros({192, 45}, DType::int32)}}));
      EXPECT_EQ(floats_of(offset), Floats(192, 3));
      EXPECT_EQ(offset.role(), Role::buffer);
      EXPECT_EQ(coder->tensor("_quantized_cdf").shape(), (Shape{192, 45}));
      EXPECT_EQ(report.resized.size(), 2);
    }
  }
}

TEST_F(LoadTensors, OthersResizeOnlyByPolicyAndOnlyIfTheLoadSucceeds) {
  Module module;
  module.register_parameter("empty", Tensor());
  module.register_buffer("table", floats({0}));
  const std::string path = saved({{"empty", floats({1})}, {"table", floats({2, 3})}});
  EXPECT_THROW(load(module, path, with_policy("resize: [empty]")), MismatchError);
  EXPECT_THROW(load(module, path, with_policy("resize: [table]")), MismatchError);
  EXPECT_EQ(module.tensor("table").shape(), Shape{1});
  load(module, path, with_policy("resize: ['*']"));
  EXPECT_EQ(floats_of(module.tensor("table")), (Floats{2, 3}));
}

TEST_F(LoadTensors, ResizingReachesEveryHandleOfATiedTensor) {
  const Tensor grown = floats({1, 2});
  const Tensor small = floats({0});
  Dict target{{"embed", small}, {"head", small.slice(Box::whole({1}))}};
  load(target, saved({{"embed", grown}, {"head", grown}}), with_policy("resize: ['*']"));
  EXPECT_EQ(floats_of(target.at("head")), (Floats{1, 2}));
  EXPECT_EQ(target.at("head").as<Tensor>().data(), target.at("embed").as<Tensor>().data());
}

TEST_F(LoadTensors, TiedNamesMustBeEqualInTheFileOrPresentOnce) {
  const auto loaded = [&](const Dict& state) {
    const auto target = module_of({{"embed", 0}});
    target->register_parameter("head", target->tensor("embed"));
    const std::string error = error_of<MismatchError>([&] { load(*target, saved(state)); });
    return std::pair(floats_of(target->tensor("head"))[0], error);
  };
  EXPECT_EQ(loaded({{"embed", floats({1})}}).first, 1);
  EXPECT_EQ(loaded({{"head", floats({2})}}).first, 2);
  EXPECT_EQ(loaded({{"embed", floats({3})}, {"head", floats({3})}}).first, 3);
  EXPECT_THAT(loaded({{"embed", floats({4})}, {"head", floats({5})}}),
              testing::Pair(0, AllOf(HasSubstr("embed"), HasSubstr("head"))));
}

TEST_F(LoadTensors, ShardedTensorsOverOneMemoryAreTied) {
  const Tensor memory = floats({0});
  const auto handle = [&] {
    const Sharding second_half({RankBox{0, {{1}, {1}}}});
    return ShardedTensor::from_local({2}, DType::float32, second_half, 0, {memory});
  };
  Dict target{{"embed", handle()}, {"head", handle()}};
  const std::string untied = saved({{"embed", floats({1, 2})}, {"head", floats({1, 3})}});
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, untied); }), HasSubstr("one tensor"));
  EXPECT_EQ(floats_of(memory), Floats{0});
  load(target, saved({{"head", floats({4, 5})}}));
  EXPECT_EQ(floats_of(memory), Floats{5});
}

TEST_F(LoadTensors, ATieInTheFileFillsBothOfAnUntiedTarget) {
  const Tensor tied = floats({1});
  for (const char* extension : {"", ".safetensors"}) {
    const auto target = module_of({{"embed", 0}, {"head", 0}});
    load(*target, saved({{"embed", tied}, {"head", tied}}, extension));
    EXPECT_EQ(floats_of(target->tensor("embed")), Floats{1});
    EXPECT_EQ(floats_of(target->tensor("head")), Floats{1});
  }
}

TEST_F(LoadTensors, CastsAreReportedAndThoseThatCouldAlterAValueNeedARule) {
  const std::string path = saved({{"w", floats({1.5})}});
  Dict wide{{"w", Tensor::zeros({1}, DType::float64)}};
  LoadReport report = load(wide, path);
  EXPECT_EQ(wide.at("w").as<Tensor>().values<double>()[0], 1.5);
  ASSERT_EQ(report.cast.size(), 1);
  EXPECT_FALSE(report.cast[0].narrows);
  EXPECT_THAT(report.warnings, IsEmpty());

  Dict narrow{{"w", Tensor::zeros({1}, DType::bfloat16)}};
  report = load(narrow, path);
  EXPECT_TRUE(report.cast.at(0).narrows);
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("narrower")));

  Dict integer{{"w", Tensor::zeros({1}, DType::int32)}};
  EXPECT_THAT(error_of<MismatchError>([&] { load(integer, path); }), HasSubstr("`cast`"));
  EXPECT_THROW(load(integer, saved({{"w", Tensor::zeros({1}, DType::int64)}})), MismatchError);
  load(integer, path, with_policy("rules: [cast: {match: w, to: int32}]"));
  EXPECT_EQ(integer.at("w").as<Tensor>().values<std::int32_t>()[0], 1);
}

TEST_F(LoadTensors, ViewsAreFilledInPlaceUnlessTheirElementsShareMemory) {
  const std::string path = saved({{"w", floats({1, 2, 3, 4}, {2, 2})}});
  const Tensor memory = Tensor::zeros({2, 3});
  Dict target{{"w", memory.slice({{0, 1}, {2, 2}}).transpose(0, 1)}};
  load(target, path);
  EXPECT_EQ(floats_of(memory), (Floats{0, 1, 3, 0, 2, 4}));
  target["w"] = Tensor::from_blob(memory.data(), {2, 2}, DType::float32, {0, 1});
  EXPECT_THROW(load(target, path), UsageError);
}

TEST_F(LoadTensors, AFailedReadSaysThatTheTargetIsPartlyOverwritten) {
  const std::string path = saved({{"w", floats({1.25, 2.5})}});
  for (const auto& file : std::filesystem::directory_iterator(path)) {
    std::string bytes = read_file(file.path());
    const std::size_t payload = bytes.find(std::string("\0\0\xa0\x3f\0\0\x20\x40", 8));
    if (payload == std::string::npos) continue;
    bytes[payload] ^= 1;
    std::ofstream(file.path(), std::ios::binary) << bytes;
  }
  Dict target{{"w", floats({0, 0})}};
  EXPECT_THAT(error_of<FormatError>([&] { load(target, path); }),
              AllOf(HasSubstr(path), HasSubstr("checksum"), HasSubstr("partly overwritten")));
  EXPECT_EQ(load(target, path, {.verify = false}).ranks[0].bytes_unverified, 8);
}

TEST_F(LoadValues, AStructureGrownInTrainingComesBack) {
  const Value grown = List{Dict{{"a", 1}}, Dict{{"b", 2}}};
  Dict target{{"k", List{}}, {"queue", List{}}, {"best", None{}}};
  load(target, saved({{"k", grown}, {"queue", List{floats({1, 2})}}, {"best", 0.5}}));
  EXPECT_EQ(target.at("k"), grown);
  EXPECT_EQ(floats_of(target.at("queue").as<List>().at(0)), (Floats{1, 2}));
  EXPECT_EQ(target.at("best"), Value(0.5));
}

TEST_F(LoadValues, KeepProtectsTensorsValuesAndWholeObjects) {
  const std::string path = saved(
      {{"model", module_of({{"w", 1}, {"head", 2}})}, {"ema", module_of({{"w", 3}})}, {"step", 4}});
  const auto model = module_of({{"w", 0}, {"head", 0}, {"new", 0}});
  const auto ema = module_of({{"w", 0}});
  Dict target{{"model", model}, {"ema", ema}, {"step", 0}};
  const LoadReport report =
      load(target, path, with_policy("keep: [model.head, model.new, ema, step]"));
  EXPECT_THAT(report.kept, testing::UnorderedElementsAre("model.head", "model.new", "ema", "step"));
  EXPECT_EQ(floats_of(model->tensor("w")), Floats{1});
  EXPECT_EQ(floats_of(model->tensor("head")), Floats{0});
  EXPECT_EQ(floats_of(ema->tensor("w")), Floats{0});
  EXPECT_EQ(target.at("step"), Value(0));
}

TEST_F(LoadValues, PerRankStateReturnsOnlyToAPerRankTargetOfTheSameWorldSize) {
  const std::string path = saved({{"rng", PerRank(Tuple{7, floats({1})})}});
  const Tensor seed = floats({0});
  Dict target{{"rng", PerRank(Tuple{0, seed})}};
  load(target, path);
  EXPECT_EQ(target.at("rng").as<PerRank>().value(), Value(Tuple{7, seed}));
  EXPECT_EQ(floats_of(seed), Floats{1});
  Dict unmarked{{"rng", None{}}};
  EXPECT_THAT(error_of<MismatchError>([&] { load(unmarked, path); }), HasSubstr("PerRank"));

  Dict of_two{{0, 1}, {1, 2}};
  of_two.set_kind(Dict::Kind::per_rank);
  of_two.attributes()["world_size"] = 2;
  const std::string from_two = saved({{"rng", of_two}});
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, from_two); }), HasSubstr("2 ranks"));
  EXPECT_EQ(load(target, from_two, with_policy("keep: [rng]")).kept, Names{"rng"});
}

TEST_F(LoadValues, ThePerRankTensorsOfTheTargetMustBeInTheCheckpoint) {
  const std::string path = saved({{"own", PerRank(Dict{{"a", floats({1})}})}});
  Dict target{{"own", PerRank(Dict{{"a", floats({0})}, {"b", floats({0})}})}};
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, path); }), HasSubstr("own.b"));
  EXPECT_EQ(load(target, path, with_policy("missing: [own.b]")).missing, Names{"own.b"});
}

struct Optimizer : Stateful {
  explicit Optimizer(Dict moments, Dict group = {{"lr", 0.1}})
      : state{{"state", std::move(moments)}, {"param_groups", List{std::move(group)}}} {}
  Dict state_dict() override { return state; }
  void load_state_dict(const Dict& loaded) override { state = loaded; }
  Dict& moments(const Value& key) { return state.at("state").as<Dict>().at(key).as<Dict>(); }
  const Value& group() { return state.at("param_groups").as<List>()[0]; }
  Dict state;
};

Dict moments(float value) {
  return {{"exp_avg", floats({value})}, {"exp_avg_sq", floats({value})}};
}

class LoadOptimizer : public WithCheckpoints {
 protected:
  LoadReport resume(Optimizer& target, const Optimizer& source, std::string_view policy = "") {
    Dict state{{"optimizer", std::shared_ptr<Optimizer>(&target, [](Optimizer*) {})}};
    return load(state, saved({{"optimizer", source.state}}), with_policy(policy));
  }
};

TEST_F(LoadOptimizer, StateFollowsNamesThroughWrappersInAnyOrder) {
  Optimizer target(Dict{{"b", moments(0)}, {"a", moments(0)}});
  const Optimizer source(Dict{{"module.a", moments(1)}, {"module.b", moments(2)}});
  EXPECT_THAT(resume(target, source).warnings, IsEmpty());
  EXPECT_EQ(floats_of(target.moments("a").at("exp_avg")), Floats{1});
  EXPECT_EQ(floats_of(target.moments("b").at("exp_avg")), Floats{2});
}

TEST_F(LoadOptimizer, StateKeyedByPositionIsSaidToBeAndMustBeWhole) {
  const Optimizer source(Dict{{0, moments(1)}, {1, moments(2)}});
  Optimizer target(Dict{{0, moments(0)}, {1, moments(0)}});
  EXPECT_THAT(resume(target, source).warnings, ElementsAre(HasSubstr("by position")));
  EXPECT_EQ(floats_of(target.moments(1).at("exp_avg")), Floats{2});
  Optimizer shorter(Dict{{0, moments(0)}});
  EXPECT_THROW(resume(shorter, source), MismatchError);
}

TEST_F(LoadOptimizer, AFreshOneGetsTheSavedStateInItsSavedDtype) {
  Optimizer target{Dict()};
  resume(target, Optimizer(Dict{{"a", moments(1e-10F)}}));
  EXPECT_EQ(floats_of(target.moments("a").at("exp_avg_sq")), Floats{1e-10F});
}

TEST_F(LoadOptimizer, AFrozenParametersStateIsUnusedButHalfAStateIsAnError) {
  const Optimizer both(Dict{{"a", moments(1)}, {"b", moments(2)}});
  Optimizer frozen(Dict{{"a", moments(0)}});
  EXPECT_EQ(resume(frozen, both).unused,
            (Names{"optimizer.state.b.exp_avg", "optimizer.state.b.exp_avg_sq"}));

  Optimizer half(Dict{{"a", Dict{{"exp_avg", floats({0})}}}});
  EXPECT_THAT(error_of<MismatchError>([&] { resume(half, both); }),
              AllOf(HasSubstr("a.exp_avg_sq"), Not(HasSubstr("b.exp_avg"))));
  EXPECT_THROW(resume(frozen, half), MismatchError);
  Optimizer renamed(Dict{{"c", moments(0)}});
  EXPECT_THROW(resume(renamed, both), MismatchError);
}

TEST_F(LoadOptimizer, ChangedHyperparametersAreReportedAndKeepPreventsThem) {
  const Optimizer source(Dict(), {{"lr", 0.1}, {"eps", 0.5}});
  const Dict tuned{{"lr", 0.25}, {"eps", 0.5}, {"fused", true}};
  Optimizer target(Dict(), tuned);
  EXPECT_THAT(resume(target, source).warnings,
              ElementsAre(HasSubstr("optimizer.param_groups.0.lr was 0.25 and is now 0.1"),
                          HasSubstr("fused was True and is now unset")));
  EXPECT_EQ(target.group(), Value(Dict{{"lr", 0.1}, {"eps", 0.5}}));

  Optimizer guarded(Dict(), tuned);
  const LoadReport report = resume(guarded, source, "keep: ['*.lr', '*.fused']");
  EXPECT_EQ(guarded.group(), Value(tuned));
  EXPECT_EQ(report.kept, (Names{"optimizer.param_groups.0.lr", "optimizer.param_groups.0.fused"}));
  EXPECT_THAT(report.warnings, IsEmpty());
}

}  // namespace
}  // namespace shardwright::test
