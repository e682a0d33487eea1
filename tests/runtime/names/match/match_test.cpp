#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <set>
#include <sstream>

#include "runtime/names/match/mismatch.h"
#include "runtime/names/match/wrappers.h"
#include "tests/runtime/names/policy/catalogs.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// The saved name for each wanted one, or "-".
Names matched(const Names& wanted, const Names& saved) {
  Names names;
  for (const auto& match : match_through_wrappers(wanted, saved)) {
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

Names numbered(const std::string& before, int count, const std::string& after, int step = 1) {
  Names names;
  for (int i = 0; i < count; ++i) names.push_back(before + std::to_string(i * step) + after);
  return names;
}

Names operator+(Names a, const Names& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

TEST(Summary, FoldsNoMoreThanItMust) {
  EXPECT_THAT(summarise_names({"a.0", "a.1"}, 2), ElementsAre("a.0", "a.1"));
  EXPECT_THAT(summarise_names(numbered("l.", 32, ".fc1.w") + numbered("l.", 3, ".fc2.w", 2), 2),
              ElementsAre("l.{0..31}.fc1.w (32 names)", "l.{0,2,4}.fc2.w (3 names)"));
  EXPECT_THAT(summarise_names(numbered("conv", 9, ".w", 2) + Names{"b"}, 2),
              ElementsAre("conv{0,2,..,16}.w (9 names)", "b"));
  const Names mixed = numbered("l.", 4, ".q") + Names{"head", "l.0.k", "l.0.v"};
  EXPECT_THAT(summarise_names(mixed, 2), ElementsAre("l.{0..3}.* (6 names)", "head"));
  EXPECT_THAT(summarise_names(mixed, 3),
              ElementsAre("l.{0..3}.q (4 names)", "head", "l.0.* (2 other names)"));
  EXPECT_THAT(summarise_names(mixed, 1), ElementsAre("* (7 names)"));
  EXPECT_THAT(summarise_names({}, 5), ElementsAre());
}

std::vector<DescribedName> described(const Names& names) {
  std::vector<DescribedName> items;
  for (const std::string& name : names) items.push_back({name, "float32 [4, 8]"});
  return items;
}

std::string report(const Names& missing, const Names& unexpected, const Catalog& catalog) {
  return describe_mismatch({described(missing), described(unexpected)}, catalog, "in.pt");
}

TEST(MismatchReport, AWrongRenameShowsBothNamesAndTheRule) {
  const Catalog catalog = apply_policy("rules:\n  - rename: {regex: 'conv\\.(\\d+)', to: 'conv$1'}",
                                       flat({"conv.0.weight", "conv.0a.weight2", "fc.weight"}));
  EXPECT_EQ(report({"conv.0.weight"}, {"conv0.weight"}, catalog),
            R"(in.pt does not fit the target: 1 missing, 1 unexpected

Missing from the checkpoint (1):
  conv.0.weight: float32 [4, 8]
      nearest in the checkpoint: conv0.weight
      made from conv.0.weight by p.yaml:2 (rename)

Unexpected in the checkpoint (1):
  conv0.weight: float32 [4, 8]
      made from conv.0.weight by p.yaml:2 (rename)
      nearest in the target: conv.0.weight

The file has every missing name until the policy changes it: see p.yaml:2 (rename).)");
}

TEST(MismatchReport, PrefersAnUnclaimedNameOfTheSameShape) {
  Mismatch mismatch{described({"net.fc1.weight"}),
                    {{"net.fc2.weight", "float32 [9]"}, {"net.lin1.weight", "float16 [4, 8]"}}};
  const Catalog catalog{flat({"net.fc0.weight", "net.fc2.weight", "net.lin1.weight"})};
  EXPECT_THAT(describe_mismatch(mismatch, catalog, "in.pt"),
              HasSubstr("nearest in the checkpoint: net.lin1.weight (float16 [4, 8])"));
  EXPECT_THAT(report({"net.fc1.weight"}, {}, catalog), HasSubstr("checkpoint: net.fc0.weight"));
  EXPECT_THAT(report({"step"}, {}, catalog), Not(HasSubstr("nearest")));
}

TEST(MismatchReport, AFoldedLineGivesAnExample) {
  Names names;
  for (char letter = 'a'; letter <= 'z'; ++letter) {
    names = names + numbered("layers.", 4, std::string(".") + letter + ".w");
  }
  EXPECT_THAT(report(names, {}, {}),
              AllOf(HasSubstr("\n  layers.{0..3}.a.w (4 names): float32 [4, 8]\n"),
                    HasSubstr("layers.{0..3}.* (36 other names), such as * = r.w")));
}

TEST(MismatchReport, ShowsMisfitsAndOtherErrors) {
  Mismatch mismatch;
  mismatch.misfits.push_back({"w", "module.w", "int8 [2]", "int8 [3]", "list it under `resize`"});
  mismatch.other.emplace_back("the hook of \"a\" said\x1b[2J no");
  EXPECT_THAT(
      describe_mismatch(mismatch, {}, "in.pt"),
      AllOf(HasSubstr("  w\n      the target has int8 [2], the checkpoint int8 [3] as module.w"),
            HasSubstr("list it under `resize`"), HasSubstr(R"(of "a" said\x1b[2J no)")));
}

TEST(MismatchReport, SuggestsTheMissingStep) {
  const Names model{"fc.w", "head.w"};
  const Names nested{"state_dict.module.fc.w", "state_dict.module.head.w"};
  const Dict snapshot{{"state_dict", flat({"module.fc.w", "module.head.w"})},
                      {"ema", flat({"fc.w"})}};
  for (const Names& unexpected : {nested + Names{"ema.fc.w"}, Names{}}) {
    EXPECT_THAT(report(model, unexpected, {snapshot}),
                AllOf(Not(HasSubstr("--select")), HasSubstr("`select: state_dict`"),
                      Not(HasSubstr("strip_prefix"))));
    EXPECT_THAT(report({"model.fc.w", "model.head.w"}, unexpected, {snapshot}),
                HasSubstr(R"(`rename: {from: "state_dict.*", to: "model.*"}`)"));
  }
  const Names prefixed{"module.net.fc.w", "module.net.head.w"};
  EXPECT_THAT(report(model, prefixed, {flat(prefixed)}), HasSubstr("`strip_prefix: module.net`"));
  EXPECT_THAT(report(prefixed, model, {flat(model)}), HasSubstr("`add_prefix: net`"));
  EXPECT_THAT(report(model, prefixed, apply_policy("select: m", Dict{{"m", flat(prefixed)}})),
              HasSubstr("`select: m.module.net`"));
  EXPECT_THAT(report({"w"}, {"module.w"}, {flat({"module.w"})}), HasSubstr("`wrappers: auto`"));
  EXPECT_THAT(report(model + Names{"x"}, nested, {snapshot}), Not(HasSubstr("every missing")));
}

TEST(MismatchReport, GivesNoAdviceThatWouldDisplaceMatchedNames) {
  const Catalog catalog{flat({"fc.weight", "fc.bias", "a.x.w"})};
  EXPECT_THAT(report({"bias"}, {}, catalog), Not(HasSubstr("every missing")));
  EXPECT_THAT(report({"head.bias"}, {}, catalog), Not(HasSubstr("every missing")));
}

TEST(MismatchReport, FitsAScreenWhateverTheNames) {
  std::mt19937 random(5);
  const auto scrambled = [&](int count, int length, std::string_view alphabet) {
    Names names(count);
    for (std::string& name : names) {
      for (int i = 0; i < length; ++i) name += alphabet[random() % alphabet.size()];
    }
    return names;
  };
  for (const Names& names : {numbered("layers.", 5000, ".q.w") + numbered("layers.", 5000, ".k.w"),
                             scrambled(10000, 12, "abcdefgh"), scrambled(3000, 20, "ab.01"),
                             scrambled(200, 3000, "ab.7\x1b\n\xff\xc3\xa9")}) {
    const Catalog catalog = apply_policy("rules: [add_prefix: x]", flat(names));
    Mismatch mismatch{described(names), described(keys_of(catalog.root)), {}, names};
    for (const std::string& name : names) {
      mismatch.misfits.push_back({name, "x." + name, name, "int", name});
    }
    const std::string text = describe_mismatch(mismatch, catalog, "in.pt");
    EXPECT_THAT(text, HasSubstr(std::to_string(names.size()) + " missing"));
    EXPECT_EQ(text.find_first_of("\x1b\xff"), std::string::npos);
    std::size_t rows = 0;
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      rows += std::max<std::size_t>(1, (line.size() + 119) / 120);
    }
    EXPECT_LE(rows, 40) << text;
  }
}

}  // namespace
}  // namespace shardwright::test
