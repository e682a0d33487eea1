// Optimizers that list their parameters, as PyTorch's do.
#include "tests/runtime/states.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

Dict adam_state(float value) {
  return {{"step", 3}, {"exp_avg", floats({value})}, {"exp_avg_sq", floats({value * value})}};
}

Dict group_of(const List& parameters, double rate = 0.1) {
  return {{"lr", rate}, {"params", parameters}};
}

// Each parameter's weight is its state's mark too, so that a mix-up shows.
Dict snapshot(const std::vector<std::pair<std::string, float>>& parameters,
              bool has_stepped = true) {
  Dict state;
  List names;
  for (const auto& [name, value] : parameters) {
    if (has_stepped) state[name] = adam_state(value);
    names.emplace_back(name);
  }
  return {{"model", module_of(parameters)},
          {"optimizer", Dict{{"state", state}, {"param_groups", List{group_of(names)}}}}};
}

Dict fresh(const Names& names) {
  std::vector<std::pair<std::string, float>> parameters;
  for (const std::string& name : names) parameters.emplace_back(name, 0);
  return snapshot(parameters, false);
}

Dict& optimizer_in(Dict& snapshot) { return snapshot.at("optimizer").as<Dict>(); }
Dict& state_in(Dict& snapshot) { return optimizer_in(snapshot).at("state").as<Dict>(); }
float mark_in(Dict& snapshot, const Value& key) {
  return floats_of(state_in(snapshot).at(key).as<Dict>().at("exp_avg"))[0];
}

Dict by_position(Dict snapshot, bool with_names) {
  Dict& group = optimizer_in(snapshot).at("param_groups").as<List>()[0].as<Dict>();
  if (with_names) group["param_names"] = group.at("params");
  Dict state;
  int position = 0;
  for (Value& key : group.at("params").as<List>()) {
    if (const Value* own = state_in(snapshot).find(key)) state[position] = *own;
    key = position++;
  }
  state_in(snapshot) = state;
  return snapshot;
}

using ListedOptimizer = WithCheckpoints;

TEST_F(ListedOptimizer, NamesWinOverOrderWhereverTheFileHasThem) {
  const Dict source = snapshot({{"module.a.w", 1}, {"module.b.w", 2}});
  for (const Dict& form : {source, by_position(source, true)}) {
    for (const char* extension : {"", ".pt", ".safetensors"}) {
      Dict target = fresh({"b.w", "a.w"});
      EXPECT_THAT(load(target, saved(form, extension)).warnings, IsEmpty());
      EXPECT_EQ(mark_in(target, "a.w"), 1);
      EXPECT_EQ(mark_in(target, "b.w"), 2);
      EXPECT_EQ(optimizer_in(target).at("param_groups"), Value(List{group_of({"b.w", "a.w"})}));
    }
  }
}

TEST_F(ListedOptimizer, PositionsTakeTheTargetOptimizersOrderNotTheModels) {
  const std::string path = saved(by_position(snapshot({{"a.w", 1}, {"b.w", 2}}), false), ".pt");
  Dict target = fresh({"b.w", "a.w"});
  optimizer_in(target)["param_groups"] = List{group_of({"a.w", "b.w"})};
  EXPECT_THAT(load(target, path).warnings, Contains(HasSubstr("by position")));
  EXPECT_EQ(mark_in(target, "a.w"), 1);

  optimizer_in(target)["param_groups"] = List{group_of({"a.w"})};
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, path); }), HasSubstr("[1] parameters"));
}

TEST_F(ListedOptimizer, AMomentOfAnotherShapeThanItsParameterIsRefused) {
  Dict source = snapshot({{"w", 1}});
  state_in(source)["w"].as<Dict>()["exp_avg"] = floats({1, 2});
  Dict target = fresh({"w"});
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, saved(source)); }),
              HasSubstr("w.exp_avg"));
}

TEST_F(ListedOptimizer, FreshStateKeepsItsDtypeAndIsShardedLikeItsParameter) {
  const auto model = std::make_shared<Module>();
  model->register_sharded(
      "w", ShardedTensor::zeros({1}, DType::float16, {Mesh::line(1), {Shard{0}}}, 0));
  Dict target = fresh({"w"});
  target["model"] = model;
  load(target, saved(snapshot({{"w", 1e-5F}})));
  const Value& square = state_in(target).at("w").as<Dict>().at("exp_avg_sq");
  EXPECT_EQ(square.as<ShardedTensor>().dtype(), DType::float32);
  EXPECT_EQ(floats_of(square), Floats{1e-5F * 1e-5F});
}

TEST_F(ListedOptimizer, AFrozenParametersStateIsUnusedAndAThawedOnesIsMissing) {
  Dict frozen = fresh({"a", "b"});
  optimizer_in(frozen)["param_groups"] = List{group_of({"a"})};
  EXPECT_THAT(load(frozen, saved(snapshot({{"a", 1}, {"b", 2}}))).unused,
              Contains("optimizer.state.b.exp_avg"));
  EXPECT_EQ(keys_of(state_in(frozen)), Names{"a"});

  Dict thawed = fresh({"a", "b"});
  const std::string path = saved(frozen);
  EXPECT_THAT(error_of<MismatchError>([&] { load(thawed, path); }), HasSubstr("optimizer.state.b"));
  EXPECT_EQ(load(thawed, path, with_policy("missing: [optimizer.state.b]")).missing,
            Names{"optimizer.state.b"});
}

TEST_F(ListedOptimizer, NeverSteppedLoadsButHalfAStateIsAnError) {
  Dict source = snapshot({{"a", 1}, {"b", 2}});
  state_in(source).at("b").as<Dict>().erase("exp_avg_sq");
  for (Dict target : {fresh({"a", "b"}), snapshot({{"a", 8}, {"b", 9}})})
    EXPECT_THAT(error_of<MismatchError>([&] { load(target, saved(source)); }),
                HasSubstr("b.exp_avg_sq"));

  state_in(source).erase("b");
  for (Dict target : {fresh({"a", "b"}), snapshot({{"a", 8}, {"b", 9}})}) {
    load(target, saved(source));
    EXPECT_EQ(keys_of(state_in(target)), Names{"a"});
    EXPECT_EQ(mark_in(target, "a"), 1);
  }
}

TEST_F(ListedOptimizer, HyperparametersGoWithTheirParametersIntoOtherGroups) {
  Dict source = snapshot({{"a", 1}, {"b", 2}});
  optimizer_in(source)["param_groups"] = List{group_of({"a"}, 0.5), group_of({"b"}, 0.25)};
  const std::string path = saved(source);
  Dict target = fresh({"a", "b"});
  EXPECT_THAT(error_of<MismatchError>([&] { load(target, path); }), HasSubstr("param_groups.0.lr"));
  load(target, path, with_policy("keep: ['*.lr']"));
  EXPECT_EQ(optimizer_in(target).at("param_groups"), Value(List{group_of({"a", "b"})}));

  optimizer_in(target)["param_groups"] = List{group_of({"b"}), group_of({"a"})};
  EXPECT_EQ(load(target, path).warnings.size(), 2);
  EXPECT_EQ(optimizer_in(target).at("param_groups"),
            Value(List{group_of({"b"}, 0.25), group_of({"a"}, 0.5)}));
}

TEST_F(ListedOptimizer, StateFollowsARuleThatNamesOnlyTheModel) {
  const Dict source = snapshot({{"enc.a.w", 1}, {"enc.b.w", 2}, {"head.w", 3}});
  const LoadOptions options = with_policy(R"(
rules:
  - rename: [{from: "model.enc.a.*", to: "model.enc.b.*"}, {from: "model.enc.b.*", to: "model.enc.a.*"}]
  - drop: "model.head.*"
  - strip_prefix: enc
    under: model
  - add_prefix: body
    under: model)");
  for (const Dict& form : {source, by_position(source, true)}) {
    const std::string converted = new_path(".pt");
    convert(saved(form), converted, {.policy = options.policy});
    for (const auto& [path, how] : {std::pair(saved(form), options), {converted, {}}}) {
      Dict target = fresh({"body.a.w", "body.b.w"});
      EXPECT_THAT(load(target, path, how).unused, IsEmpty());
      EXPECT_EQ(mark_in(target, "body.a.w"), 2);
      EXPECT_EQ(mark_in(target, "body.b.w"), 1);
    }
  }
}

TEST_F(ListedOptimizer, StateFollowsARuleThatNamesItToo) {
  Dict target = fresh({"x.w", "b.w"});
  load(target, saved(snapshot({{"a.w", 1}, {"b.w", 2}})),
       with_policy(R"(rules: [rename: {regex: '\.a\.', to: '.x.'}])"));
  EXPECT_EQ(mark_in(target, "x.w"), 1);
  EXPECT_EQ(mark_in(target, "b.w"), 2);
}

TEST_F(ListedOptimizer, PositionsAreRefusedWhenARuleReordersOrDropsTheirParameters) {
  const std::string path = saved(by_position(snapshot({{"a", 1}, {"b", 2}}), false), ".pt");
  const LoadOptions swap =
      with_policy("rules: [rename: [{from: model.a, to: model.b}, {from: model.b, to: model.a}]]");
  Dict target = fresh({"a", "b"});
  EXPECT_THAT(error_of([&] { load(target, path, swap); }),
              AllOf(HasSubstr("rules.yaml:1"), HasSubstr("by position")));
  EXPECT_THROW(convert(path, new_path(), {.policy = Policy::parse("rules: [drop: model.a]", "p")}),
               Error);
  target.erase("optimizer");
  EXPECT_EQ(load(target, path, swap).tensors, 2);
}

TEST_F(ListedOptimizer, SeveralOptimizersEachGetTheirOwn) {
  Dict source = snapshot({{"a", 1}, {"b", 2}});
  Dict target = fresh({"a", "b"});
  for (Dict* both : {&source, &target}) {
    Dict state;
    if (both == &source) state["b"] = state_in(source).pop("b");
    (*both)["aux"] = Dict{{"state", state}, {"param_groups", List{group_of({"b"})}}};
    optimizer_in(*both)["param_groups"] = List{group_of({"a"})};
  }
  load(target, saved(source));
  EXPECT_EQ(keys_of(state_in(target)), Names{"a"});
  target["optimizer"] = target.pop("aux");
  EXPECT_EQ(mark_in(target, "b"), 2);
}

TEST_F(ListedOptimizer, PositionsAreRefusedWhereTheSavedModelHasAnotherOrder) {
  const std::string path = saved(by_position(snapshot({{"a.w", 1}, {"b.w", 2}}), false), ".pt");
  Dict swapped = fresh({"b.w", "a.w"});
  EXPECT_THAT(error_of<MismatchError>([&] { load(swapped, path); }), HasSubstr("another order"));
  Dict target = fresh({"a.w", "b.w"});
  EXPECT_THAT(load(target, path).warnings, IsEmpty());
  EXPECT_EQ(mark_in(target, "b.w"), 2);
}

TEST_F(ListedOptimizer, StateFollowsAHookThatRenamesItsParameter) {
  Dict target = fresh({"a", "new"});
  const auto model = module_of({{"a", 0}, {"new", 0}});
  model->register_load_pre_hook(
      [](LoadContext& context) { context.state_dict["new"] = context.state_dict.pop("old"); });
  target["model"] = model;
  EXPECT_THAT(load(target, saved(snapshot({{"a", 1}, {"old", 2}}))).unused, IsEmpty());
  EXPECT_EQ(mark_in(target, "new"), 2);
}

TEST_F(ListedOptimizer, AFlattenedOneLoads) {
  Dict source = snapshot({{"a.w", 1}});
  source["optimizer"] = Dict{{"state.a.w.exp_avg", floats({7})}, {"param_groups.a.w.lr", 0.5}};
  Dict target = fresh({"a.w"});
  load(target, saved(source));
  EXPECT_EQ(mark_in(target, "a.w"), 7);
  EXPECT_EQ(optimizer_in(target).at("param_groups"), Value(List{group_of({"a.w"}, 0.5)}));
}

TEST_F(ListedOptimizer, ASchedulersRatesFollowTheirGroups) {
  Dict source = snapshot({{"a", 1}, {"b", 2}});
  optimizer_in(source)["param_groups"] = List{group_of({"a"}, 0.5), group_of({"b"}, 0.25)};
  source["scheduler"] = Dict{{"base_lrs", List{1.0, 2.0}}, {"milestones", List{3, 4}}};
  Dict target = fresh({"a", "b"});
  optimizer_in(target)["param_groups"] = List{group_of({"b"}), group_of({"a"})};
  target["scheduler"] = Dict{{"base_lrs", List{}}, {"milestones", List{}}};
  EXPECT_THAT(load(target, saved(source)).warnings, IsEmpty());
  EXPECT_EQ(target.at("scheduler"),
            Value(Dict{{"base_lrs", List{2.0, 1.0}}, {"milestones", List{3, 4}}}));
}

}  // namespace
}  // namespace shardwright::test
