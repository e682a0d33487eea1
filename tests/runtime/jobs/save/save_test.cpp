#include <filesystem>

#include "runtime/jobs/convert/convert.h"
#include "runtime/jobs/save/save.h"
#include "shard/tree.h"
#include "tests/runtime/states.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Save : public WithCheckpoints, public testing::WithParamInterface<const char*> {};

INSTANTIATE_TEST_SUITE_P(Formats, Save, testing::Values("", ".safetensors"));

TEST_P(Save, KeepsPlainValuesTiesAndRoles) {
  const Value plain = Dict{{3, Tuple{true, None{}, -1, 0.1}},
                           {"text", List{"é\n", Bytes{std::string("\0\xff", 2)}}},
                           {"big", std::uint64_t{1} << 63},
                           {"empty", Dict()}};
  const auto model = module_of({{"embed", 1}});
  model->register_parameter("head", model->tensor("embed"));
  model->register_buffer("none", Tensor());
  model->register_buffer("nothing", Tensor());
  model->register_buffer("cache", floats({1}), false);

  const Dict back = read(saved({{"model", model}, {"plain", plain}}, GetParam())).as<Dict>();
  EXPECT_EQ(back.at("plain"), plain);
  const auto& tensors = back.at("model").as<Dict>();
  EXPECT_EQ(keys_of(tensors), (Names{"embed", "head", "none", "nothing"}));
  EXPECT_EQ(floats_of(tensors.at("head")), Floats{1});
  // In safetensors each tied name has its own copy.
  EXPECT_EQ(tensors.at("embed") == tensors.at("head"), std::string_view(GetParam()).empty());
  EXPECT_NE(tensors.at("none"), tensors.at("nothing"));
  EXPECT_EQ(tensors.at("head").as<Tensor>().role(), Role::parameter);
  EXPECT_EQ(tensors.at("none").as<Tensor>().role(), Role::buffer);
}

TEST_P(Save, WritesViewsByTheirValues) {
  const Tensor base = floats({1, 2, 3, 4}, {2, 2});
  const Dict state{
      {"base", base}, {"t", base.transpose(0, 1)}, {"row", base.slice({{0, 0}, {1, 2}})}};
  const Dict back = read(saved(state, GetParam())).as<Dict>();
  EXPECT_EQ(floats_of(back.at("base")), (Floats{1, 2, 3, 4}));
  EXPECT_EQ(floats_of(back.at("t")), (Floats{1, 3, 2, 4}));
  EXPECT_EQ(floats_of(back.at("row")), (Floats{1, 2}));
}

TEST_P(Save, ReplacesACheckpointOnlyIfAskedAndOnlyWithAWholeOne) {
  const std::string path = saved({{"w", floats({1})}}, GetParam());
  const auto stored = [&] { return floats_of(read(path).as<Dict>().at("w")); };
  const auto files = [&] {
    const std::filesystem::recursive_directory_iterator all(
        std::filesystem::path(path).parent_path());
    return std::distance(begin(all), end(all));
  };
  const auto files_before = files();
  EXPECT_THAT(error_of([&] { save({{"w", floats({2})}}, path); }), HasSubstr("overwrite"));
  EXPECT_THROW(save({{"w", rows({4}, 0, 2)}}, path, {.overwrite = true}), MismatchError);
  EXPECT_EQ(stored(), Floats{1});
  save({{"w", floats({3})}}, path, {.overwrite = true, .sync = false});
  EXPECT_EQ(stored(), Floats{3});
  EXPECT_EQ(files(), files_before);
}

TEST_P(Save, RefusesAShardedTensorWithAHoleAndLeavesNothing) {
  const std::string path = new_path(GetParam());
  EXPECT_THAT(error_of<MismatchError>([&] {
                save({{"w", rows({4}, 0, 2)}}, path);
              }),
              HasSubstr("no shard holds elements [2:4]"));
  EXPECT_THROW(save({{"w", rows({4}, 1, 2)}}, path), UsageError);
  EXPECT_FALSE(std::filesystem::exists(path));
}

class Convert : public WithCheckpoints {
 protected:
  Dict converted(const Dict& state, ConvertOptions options) {
    const std::string path = new_path();
    options.output.sync = false;
    report = convert(saved(state), path, options);
    return read(path).as<Dict>();
  }
  SaveReport report;
};

TEST_F(Convert, SixElementsGoThroughFourShardsOneOfThemEmpty) {
  const Floats elements{0, 1, 2, 3, 4, 5};
  EXPECT_EQ(floats_of(converted({{"w", floats(elements)}}, {.shards = 4}).at("w")), elements);
}

TEST_F(Convert, OverwritesADirectoryWithoutRenamingOne) {
  const std::string path = new_path();
  convert(saved({{"w", floats({1})}}), path, {.output = {.format = "dcp"}});
  WatchedFiles files;
  files.on_access = [&](const WatchedFiles::Access& access) {
    if (access.action == "rename" && !access.path.starts_with(path + "/")) throw IoError("busy");
  };
  const ConvertOptions options{.output = {.format = "dcp", .overwrite = true}};
  convert_checkpoint(files, saved({{"w", floats({2})}}), path, options);
  EXPECT_EQ(floats_of(read(path).as<Dict>().at("w")), Floats{2});
}

TEST_F(Convert, DtypeCastsWeightsAndNothingElse) {
  const auto weight = [] { return floats({1.5}); };
  const Tensor tied = weight();
  const Value back = converted(
      {{"model", Dict{{"embed", tied},
                      {"head", tied},
                      {"norm.scale", weight()},
                      {"temperature", Tensor::zeros({})},
                      {"ids", Tensor::zeros({1}, DType::int64)},
                      {"phase", Tensor::zeros({1}, DType::complex64)},
                      {"q.weight", Tensor::zeros({1}, DType::float8_e4m3fn)},
                      {"q.weight_scale_inv", weight()},
                      {"q.bias", weight()}}},
       {"opt", Dict{{"state", Dict{{0, Dict{{"sum", weight()}}}}}, {"param_groups", List{}}}},
       {"optimizer.state.w.square_avg", weight()},
       {"rng", PerRank(weight())}},
      {.dtype = DType::float64});
  Names cast;
  walk(back, [&](const std::string& name, const Value& node) {
    if (node.is<Tensor>() && node.as<Tensor>().dtype() == DType::float64) {
      EXPECT_EQ(node.as<Tensor>().values<double>()[0], 1.5);
      cast.push_back(name);
    }
    return true;
  });
  EXPECT_EQ(cast, (Names{"model.embed", "model.head", "model.norm.scale", "model.q.bias"}));
  const auto& model = back.as<Dict>().at("model").as<Dict>();
  EXPECT_EQ(model.at("embed"), model.at("head"));
  EXPECT_THROW(converted({{"w", weight()}}, {.dtype = DType::int8}), UsageError);
}

TEST_F(Convert, LikeGivesTheModelsNamesOrderAndDtypes) {
  const std::string like =
      saved({{"b", Tensor::zeros({1}, DType::float64)}, {"a", floats({0})}}, ".safetensors");
  const Dict back = converted({{"module.a", floats({1})}, {"module.b", floats({2})}, {"epoch", 3}},
                              {.like = like});
  EXPECT_EQ(keys_of(back), (Names{"b", "a"}));
  EXPECT_EQ(floats_of(back.at("a")), Floats{1});
  EXPECT_EQ(back.at("b").as<Tensor>().values<double>()[0], 2);
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("epoch")));
}

TEST_F(Convert, LikeRefusesAMismatchUnlessThePolicyAllowsIt) {
  const std::string like = saved({{"a", floats({0})}, {"head", floats({9})}, {"table", Tensor()}});
  const Dict source{{"a", floats({1})}, {"table", floats({2, 3})}};
  EXPECT_THAT(error_of<MismatchError>([&] { converted(source, {.like = like}); }),
              HasSubstr("head"));
  const Dict back = converted(source, {.policy = Policy::parse("missing: warn"), .like = like});
  EXPECT_EQ(floats_of(back.at("head")), Floats{9});
  EXPECT_EQ(floats_of(back.at("table")), (Floats{2, 3}));
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("head")));
}

TEST_F(Convert, LikeFillsATieFromEitherNameAndDropsNoneThatDiffers) {
  const Tensor tied = floats({0});
  const std::string like = saved({{"embed", tied}, {"head", tied}});
  Dict back = converted({{"head", floats({1})}}, {.like = like});
  EXPECT_EQ(floats_of(back.at("embed")), Floats{1});
  EXPECT_EQ(back.at("embed"), back.at("head"));
  back = converted({{"embed", floats({1})}, {"head", floats({2})}}, {.like = like});
  EXPECT_EQ(floats_of(back.at("embed")), Floats{1});
  EXPECT_EQ(floats_of(back.at("head")), Floats{2});
}

}  // namespace
}  // namespace shardwright::test
