#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <set>

#include "runtime/names/match/wrappers.h"
#include "tests/runtime/names/catalogs.h"

namespace shardwright::test {
namespace {

using testing::ElementsAre;

// The saved name for each wanted one, or "-".
Names matched(const Names& wanted, const Names& saved) {
  Names names;
  for (const auto& match :
       match_through_wrappers({wanted.begin(), wanted.end()}, {saved.begin(), saved.end()})) {
    names.push_back(match ? saved[*match] : "-");
  }
  return names;
}

void expect_pairs(const Names& one, const Names& other) {
  EXPECT_EQ(matched(one, other), other);
  EXPECT_EQ(matched(other, one), one);
  EXPECT_EQ(matched(one, Names(other.rbegin(), other.rend())), other);
}

TEST(Wrappers, AreSeenThroughAtAnyDepth) {
  expect_pairs({"model.fc.weight", "head.weight"}, {"model._orig_mod.fc.weight", "head.weight"});
  for (const char* name : {"_orig_mod.module.w", "module._orig_mod.w", "module.module.w"}) {
    expect_pairs({"w"}, {name});
  }
  expect_pairs({"module.a.b.w"}, {"_fsdp_wrapped_module.a._checkpoint_wrapped_module.b.w"});
  expect_pairs({"optimizer.state.fc.w.exp_avg"}, {"optimizer.state.module.fc.w.exp_avg"});
  EXPECT_EQ(without_wrappers("module.modules.my_module._orig_mod.module"),
            "modules.my_module.module");
}

TEST(Wrappers, ARealChildNamedModuleKeepsItsOwnWeights) {
  expect_pairs({"module.0.weight"}, {"_orig_mod.module.0.weight"});
  expect_pairs({"w", "module.w"}, {"w", "module.w"});
  expect_pairs({"w", "module.w"}, {"_orig_mod.w", "_orig_mod.module.w"});
  expect_pairs({"w", "module.w"}, {"module.w", "module.module.w"});
  expect_pairs({"m.w", "m.module.w"}, {"m._orig_mod.module.w", "m._orig_mod.module.module.w"});
  expect_pairs({"w", "module.w"}, {"w", "module.module.w"});
  expect_pairs({"n_averaged", "module.w"}, {"n_averaged", "module.w"});
  expect_pairs({"n_averaged", "module.w"}, {"n_averaged", "module.module.w"});
}

TEST(Wrappers, NothingAmbiguousIsMatched) {
  EXPECT_THAT(matched({"w"}, {"module.w", "w"}), ElementsAre("w"));
  EXPECT_THAT(matched({"w"}, {"module.w", "_orig_mod.w"}), ElementsAre("_orig_mod.w"));
  EXPECT_THAT(matched({"w"}, {"module.w", "module.module.w"}), ElementsAre("-"));
  EXPECT_THAT(matched({"w"}, {"_orig_mod.w", "_fsdp_wrapped_module.w"}), ElementsAre("-"));
  EXPECT_THAT(matched({"w"}, {"w", "w"}), ElementsAre("-"));
  EXPECT_THAT(matched({"module.a.w", "a.module.w"}, {"a.w"}), ElementsAre("-", "-"));
  EXPECT_THAT(matched({"w", "module.w"}, {"module.w", "module.module.module.w"}),
              ElementsAre("-", "module.w"));
  EXPECT_THAT(matched({"a"}, {"a.module"}), ElementsAre("-"));
}

Names random_model(std::mt19937& random) {
  const Names children{"a.", "b.", "module."};
  std::set<std::string> names;
  for (int i = 0; i < 10; ++i) {
    std::string name;
    for (auto depth = random() % 4; depth > 0; --depth) name += children[random() % 3];
    names.insert(name + "w");
  }
  return {names.begin(), names.end()};
}

// Wraps the whole model, and compiles its children "a".
Names wrap(Names names, std::mt19937& random) {
  const Names wrappers{"module.", "_orig_mod.", "_fsdp_wrapped_module."};
  std::string prefix;
  for (auto count = random() % 4; count > 0; --count) prefix += wrappers[random() % 3];
  const bool compiled = random() % 2 == 0;
  for (std::string& name : names) {
    if (compiled && name.starts_with("a.")) name.insert(2, "_orig_mod.");
    name.insert(0, prefix);
  }
  return names;
}

TEST(Wrappers, AnyWrappingOfAModelMatchesAnyOther) {
  std::mt19937 random(11);
  for (int round = 0; round < 500; ++round) {
    Names model = random_model(random);
    std::shuffle(model.begin(), model.end(), random);
    const Names saved = wrap(model, random);
    Names shuffled = saved;
    std::shuffle(shuffled.begin(), shuffled.end(), random);
    ASSERT_EQ(matched(wrap(model, random), shuffled), saved);
  }
}

TEST(Wrappers, UnrelatedModelsMatchOneToOneInAnyOrder) {
  std::mt19937 random(12);
  for (int round = 0; round < 500; ++round) {
    const Names wanted = wrap(random_model(random), random);
    Names saved = wrap(random_model(random), random);
    const Names found = matched(wanted, saved);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (found[i] == "-") continue;
      ASSERT_EQ(without_wrappers(found[i]), without_wrappers(wanted[i]));
      ASSERT_EQ(std::count(found.begin(), found.end(), found[i]), 1);
    }
    std::shuffle(saved.begin(), saved.end(), random);
    ASSERT_EQ(matched(Names(wanted.rbegin(), wanted.rend()), saved),
              Names(found.rbegin(), found.rend()));
  }
}

}  // namespace
}  // namespace shardwright::test
