#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <sstream>

#include "runtime/names/advice/mismatch.h"
#include "tests/runtime/names/catalogs.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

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
