#include <gmock/gmock.h>

#include <map>
#include <random>

#include "tests/runtime/names/catalogs.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

Value after(const std::string& rules, Value root) {
  return apply_policy("rules: [" + rules + "]", std::move(root)).root;
}

Names renamed(const std::string& rules, const Names& names) {
  return keys_of(after(rules, flat(names)));
}

std::string apply_error(std::string_view yaml, Value root) {
  return error_of<PolicyError>([&] { apply_policy(yaml, root); });
}

// Equality covers order, key types, kinds, attributes and the identity of tensors.
testing::AssertionResult same(const Value& found, const Value& wanted) {
  if (found == wanted) return testing::AssertionSuccess();
  return testing::AssertionFailure() << repr(found) << "\nis not\n" << repr(wanted);
}

// A state dict whose "_metadata" holds each module's original path.
Dict state_dict(const Names& names, const Names& modules) {
  Dict dict = flat(names);
  dict.set_kind(Dict::Kind::ordered);
  Dict metadata;
  for (const std::string& module : modules) metadata[module] = module;
  dict.attributes()["_metadata"] = metadata;
  return dict;
}

std::string metadata_of(const Value& dict) {
  return repr(dict.as<Dict>().attributes().at("_metadata"));
}

TEST(Rename, ReplaysWildcards) {
  EXPECT_THAT(renamed("rename: {from: 'features.{n}.*', to: 'blocks.{n}.*'}",
                      {"features.0.a.w", "features.w", "x.features.1.w"}),
              ElementsAre("blocks.0.a.w", "features.w", "x.features.1.w"));
  EXPECT_THAT(renamed("rename: {from: '{a}.{b}.w', to: '{b}.{a}.{a}'}", {"x.y.w", "x.y.z.w"}),
              ElementsAre("y.x.x", "x.y.z.w"));
  EXPECT_THAT(renamed("rename: {from: '*_*', to: '*-*'}", {"a_b_c"}), ElementsAre("a-b_c"));
  EXPECT_THAT(renamed("rename: {from: '*.g', to: 'm.*.w'}", {"g", "a.b.g", "ag"}),
              ElementsAre("m.w", "m.a.b.w", "ag"));
  EXPECT_THAT(renamed("rename: {from: 'a+(*', to: 'b*'}", {"a+(\xff\n", "aa("}),
              ElementsAre("b\xff\n", "aa("));
}

TEST(Rename, RegexReplacesEveryMatch) {
  EXPECT_THAT(renamed(R"(rename: {regex: 'conv\.(\d+)', to: 'conv\1'})", {"conv.0.conv.12.w"}),
              ElementsAre("conv0.conv12.w"));
  EXPECT_THAT(renamed("rename: {regex: '^(a)', to: '$1$$'}", {"a.a"}), ElementsAre("a$.a"));
  EXPECT_THAT(renamed(R"(rename: {regex: 'old\.', to: ''})", {"a.old.w"}), ElementsAre("a.w"));
}

TEST(Rename, AListSwapsAndAChainComposes) {
  const Value a = unread();
  const Value b = unread();
  const Catalog swapped = apply_policy(
      "rules:\n- rename:\n  - {from: a, to: b}\n"
      "  - {regex: b, to: a}",
      Dict{{"a", a}, {"b", b}});
  EXPECT_TRUE(same(swapped.root, Dict{{"b", a}, {"a", b}}));
  EXPECT_EQ(swapped.origins.at("a").stored_name, "b");
  EXPECT_EQ(swapped.origins.at("a").rule, "p.yaml:4 (rename)");

  const Catalog chained = apply_policy(
      "rules:\n- rename: {from: a, to: x}\n- rename: {from: x, to: y}", Dict{{"a", a}, {"b", b}});
  EXPECT_TRUE(same(chained.root, Dict{{"y", a}, {"b", b}}));
  ASSERT_EQ(chained.origins.size(), 1);
  EXPECT_EQ(chained.origins.at("y").stored_name, "a");
  EXPECT_EQ(chained.origins.at("y").rule, "p.yaml:3 (rename)");
}

TEST(Rename, NeverLosesAName) {
  EXPECT_EQ(apply_error("rules:\n- rename: {from: '*.w', to: w}", flat({"a.w", "b.w"})),
            R"(p.yaml:2 (rename): "a.w" and "b.w" collide: both would be named "w")");
  EXPECT_THAT(apply_error("rules: [strip_prefix: a]", Dict{{"b", flat({"w"})}, {"a.b.w", 1}}),
              HasSubstr("collide"));
  EXPECT_THAT(apply_error("rules: [unwrap]", flat({"_orig_mod.w", "w"})), HasSubstr("collide"));
  for (const Dict& root :
       {Dict{{"x", 1}, {"m", flat({"w"})}}, Dict{{"m", flat({"w"})}, {"x", 1}}}) {
    EXPECT_THAT(apply_error("rules: [rename: {from: x, to: m}]", root),
                HasSubstr("both a value and a subtree"));
  }
  EXPECT_THAT(apply_error("rules: [rename: {regex: '.*', to: ''}]", flat({"w"})),
              HasSubstr("no name"));
}

TEST(Rules, OneThatMatchesNothingShowsWhatIsThere) {
  const Dict root{{"model", flat({"features.0.weight", "head.bias"})}, {"epoch", 3}};
  EXPECT_THAT(apply_error("rules:\n- unwrap\n- drop: model.head.baias", root),
              AllOf(StartsWith("p.yaml:3 (drop): "), HasSubstr("\n  model.head.bias\n"),
                    HasSubstr("optional: true")));
  EXPECT_THAT(apply_error("rules: [drop: '*.faetures.*']", root),
              HasSubstr("nearest names at this point are:\n  model.features.0.weight\nIf"));
  EXPECT_THAT(apply_error("rules: [drop: model]", root), HasSubstr(R"(write "model.*")"));
  EXPECT_THAT(apply_error("rules: [strip_prefix: mod]", root), HasSubstr("model.head.bias"));
  EXPECT_THAT(apply_error("rules: [{add_prefix: a, under: net}]", root),
              AllOf(HasSubstr(R"(nothing under "net")"), HasSubstr("model.head.bias")));
  EXPECT_THAT(apply_error("rules: [cast: {match: epoch, to: int8}]", root),
              HasSubstr("matches no tensor"));
  EXPECT_THAT(apply_error("rules:\n- drop:\n  - epoch\n  - step", root), StartsWith("p.yaml:4"));
  EXPECT_THAT(
      apply_error("rules:\n- rename:\n  - {from: epoch, to: e}\n  - {from: q, to: r}", root),
      StartsWith("p.yaml:4"));
  EXPECT_TRUE(same(after("{drop: step, optional: true}, {unwrap: , under: net}", root), root));
}

TEST(Rules, PrefixesAreWholeComponentsTakenOnce) {
  EXPECT_THAT(renamed("strip_prefix: a.", {"a.a.w", "ab.w", "b.a.w", "a"}),
              ElementsAre("a.w", "ab.w", "b.a.w", "a"));
  EXPECT_THAT(renamed("{add_prefix: x.y, under: m}", {"m.w", "mm.w"}),
              ElementsAre("m.x.y.w", "mm.w"));
  EXPECT_THAT(renamed("{drop: ['*.b', 'a.b'], under: m}", {"m.b", "m.a.b", "b"}), ElementsAre("b"));
}

TEST(Tree, UntouchedPartsKeepTheirForm) {
  const Value w = unread();
  Dict ranks{{0, unread()}, {1, unread()}};
  ranks.set_kind(Dict::Kind::per_rank);
  const Object object{Object::Kind::instance, "argparse", "Namespace", Dict{{"state", 1}}};
  const Dict rest{{7, Tuple{1, List{}, List{2.5, None()}}},
                  {"", Dict()},
                  {"ema", state_dict({"w"}, {"", "odd"})},
                  {"a.b", 1},
                  {"a", Dict{{"b", 2}}}};
  EXPECT_TRUE(same(after("rename: [{from: w, to: v}, {from: rng, to: r}, {from: args, to: o}]",
                         Dict{{"w", w}, {"rest", rest}, {"rng", ranks}, {"args", object}}),
                   Dict{{"v", w}, {"rest", rest}, {"r", ranks}, {"o", object}}));
  EXPECT_THAT(apply_error("rules: [drop: rng.0]", Dict{{"rng", ranks}}), HasSubstr("matches no"));
}

TEST(Tree, MovedLeavesKeepTheirNesting) {
  const Value w = unread();
  const Dict moments{{"exp_avg", w}, {"steps", List{1, 2}}};
  EXPECT_TRUE(same(
      after("{strip_prefix: net, under: state}", Dict{{"state", Dict{{"net.fc.weight", moments}}}}),
      Dict{{"state", Dict{{"fc.weight", moments}}}}));
  EXPECT_TRUE(same(after("rename: {from: 's.0.*', to: 's.5.*'}", Dict{{"s", Dict{{0, moments}}}}),
                   Dict{{"s", Dict{{5, moments}}}}));
  const Dict model = state_dict({"fc.w", "b"}, {"", "fc"});
  EXPECT_TRUE(same(after("rename: {from: 'state_dict.*', to: 'model.*'}",
                         Dict{{"state_dict", model}, {"epoch", 1}}),
                   Dict{{"model", model}, {"epoch", 1}}));
  EXPECT_TRUE(same(
      after("rename: {from: x, to: m.fc.x}", Dict{{"x", w}, {"epoch", 1}, {"m", Dict{{"a", 2}}}}),
      Dict{{"epoch", 1}, {"m", Dict{{"a", 2}, {"fc.x", w}}}}));
  EXPECT_TRUE(same(after("rename: {from: tensor, to: fc.w}", w), Dict{{"fc.w", w}}));
}

TEST(Tree, ListPositionsNeverShift) {
  const Dict root{{"t", Tuple{"a", "b", "c"}}};
  EXPECT_TRUE(same(after("drop: t.2", root), Dict{{"t", Tuple{"a", "b"}}}));
  EXPECT_TRUE(same(after("drop: t.0", root), Dict{{"t", Dict{{1, "b"}, {2, "c"}}}}));
  EXPECT_TRUE(same(after("rename: [{from: t.0, to: t.1}, {from: t.1, to: t.0}]", root),
                   Dict{{"t", Tuple{"b", "a", "c"}}}));
  EXPECT_TRUE(same(after("drop: 't.*'", root), Dict()));
}

Value random_tree(std::mt19937& random, int depth) {
  if (depth == 0 || (depth < 4 && random() % 3 == 0)) return unread();
  if (depth < 4 && random() % 4 == 0) return List{random_tree(random, depth - 1), unread()};
  const std::vector<Value> keys{"a", "b", "c.a", "c.b.0", 0, 1};
  Dict dict = state_dict({}, {"", "c"});
  for (int i = 0; i < 3; ++i) dict[keys[random() % keys.size()]] = random_tree(random, depth - 1);
  return dict;
}

TEST(Tree, AnyRenameGivesEachTensorItsNewName) {
  std::mt19937 random(7);
  const Names parts{"a", "b", "c", "0", "1", "c.a", "x", "a.b"};
  int applied = 0;
  for (int round = 0; round < 400; ++round) {
    const Value root = random_tree(random, 4);
    const std::string from = parts[random() % 5] + ".";
    const std::string to = random() % 5 == 0 ? "" : parts[random() % parts.size()] + ".";
    std::map<std::string, EntryPtr> wanted;
    bool collides = false;
    for (auto [name, entry] : stored_tensors(root)) {
      if (const auto at = name.find(from); at != std::string::npos) name.replace(at, 2, to);
      collides = !wanted.emplace(name, entry).second || collides;
    }
    const std::string rule =
        "{rename: {from: '*." + from + "*', to: '*." + to + "*'}, optional: true}";
    SCOPED_TRACE(rule + " on " + repr(root));
    std::map<std::string, EntryPtr> found;
    try {
      for (auto& [name, entry] : stored_tensors(after(rule, root))) found[name] = entry;
    } catch (const PolicyError& error) {
      EXPECT_THAT(error.what(), HasSubstr(collides ? "collide" : "both a value and a subtree"));
      continue;
    }
    ASSERT_FALSE(collides);
    ASSERT_EQ(found, wanted);
    ++applied;
  }
  EXPECT_GT(applied, 250);
}

TEST(Select, TakesASubtreeOrAPrefix) {
  const Dict model =
      state_dict({"enc.fc.w", "dec.w"}, {"", "enc", "enc.fc", "enc.act", "dec", "act"});
  const Dict root{{"epoch", 3}, {"model", model}};
  const Catalog whole = apply_policy("select: model", root);
  EXPECT_TRUE(same(whole.root, model));
  EXPECT_EQ(whole.origins.at("dec.w").stored_name, "model.dec.w");

  const Value part =
      Policy::parse("select: epoch").with_select("model.enc.").rules().apply({root}).root;
  EXPECT_THAT(keys_of(part), ElementsAre("fc.w"));
  EXPECT_EQ(metadata_of(part), R"({"": "enc", "fc": "enc.fc", "act": "enc.act"})");
  EXPECT_TRUE(same(apply_policy("select: model.dec.w", root).root, model.at("dec.w")));
  EXPECT_THAT(keys_of(apply_policy("select: m", Dict{{"m", flat({"a"})}, {"m.b", 1}}).root),
              ElementsAre("a", "b"));
}

TEST(Select, ListsWhatIsThere) {
  const Dict root{{"epoch", 3}, {"model", flat({"enc.w", "dec.w"})}};
  EXPECT_EQ(apply_error("\nselect: state_dict", root),
            "p.yaml:2 (select): the checkpoint has no \"state_dict\". It holds:\n"
            "  epoch\n  model.enc.w\n  model.dec.w");
  EXPECT_THAT(apply_error("select: model.en", root), HasSubstr("\"model\" holds:\n  model.enc.w"));
  EXPECT_THAT(apply_error("select: a", flat({"a", "a.b"})), HasSubstr("name of a value"));
}

TEST(Metadata, FollowsItsModule) {
  const Dict plain = state_dict({"f.0.w", "f.2.w", "bn.w"}, {"", "f", "f.0", "f.1", "f.2", "bn"});
  EXPECT_EQ(metadata_of(after("rename: {from: 'f.*', to: 'g.*'}", plain)),
            R"({"": "", "g": "f", "g.0": "f.0", "g.1": "f.1", "g.2": "f.2", "bn": "bn"})");
  EXPECT_EQ(metadata_of(after("rename: [{from: f.0.w, to: bn.w}, {from: bn.w, to: f.0.w}]", plain)),
            R"({"": "", "f": "f", "bn": "f.0", "f.1": "f.1", "f.2": "f.2", "f.0": "bn"})");

  const Dict small = state_dict({"bn.w"}, {"", "bn", "act"});
  const Value wrapped = after("add_prefix: module", small);
  EXPECT_EQ(metadata_of(wrapped),
            R"({"module": "", "": "", "module.bn": "bn", "module.act": "act"})");
  EXPECT_EQ(metadata_of(after("unwrap", wrapped)), metadata_of(small));
  EXPECT_EQ(metadata_of(after("strip_prefix: m", Dict{{"m", small}, {"epoch", 1}})),
            metadata_of(small));
  EXPECT_EQ(metadata_of(after(
                "unwrap", state_dict({"module._orig_mod.bn.w"},
                                     {"", "module", "module._orig_mod", "module._orig_mod.bn"}))),
            R"({"": "module._orig_mod", "bn": "module._orig_mod.bn"})");
}

TEST(Unwrap, RemovesWrappersOnly) {
  for (const char* name : {"_orig_mod.module.w", "module._orig_mod.w", "module.module.w", "w",
                           "_fsdp_wrapped_module._checkpoint_wrapped_module.w"}) {
    EXPECT_THAT(renamed("unwrap", {name}), ElementsAre("w")) << name;
  }
  EXPECT_THAT(renamed("unwrap", {"model._orig_mod.fc.weight", "head.weight", "a._orig_mod"}),
              ElementsAre("model.fc.weight", "head.weight", "a._orig_mod"));
  EXPECT_THAT(renamed("unwrap", {"module.w", "module.module.w", "module.a.module.w"}),
              ElementsAre("w", "module.w", "a.module.w"));
  EXPECT_THAT(renamed("{unwrap: , under: g}", {"g.module.w", "d._orig_mod.w"}),
              ElementsAre("g.w", "d._orig_mod.w"));
}

TEST(Unwrap, LeavesAnAveragedModelAlone) {
  for (const Value& count : {unread({}), Value(3)}) {
    const Dict averaged{{"n_averaged", count}, {"module.w", unread()}};
    EXPECT_TRUE(same(after("unwrap", averaged), averaged));
    EXPECT_TRUE(same(after("add_prefix: module, unwrap", averaged), averaged));
  }
}

TEST(Unwrap, TreatsEachDictOnItsOwn) {
  const Dict model = state_dict({"fc.w"}, {"", "fc"});
  const Dict settings{{"module", Dict{{"depth", 3}}}};
  const Value w = unread();
  const Value found = after("unwrap", Dict{{"g", Dict{{"module", Dict{{"module", model}}}}},
                                           {"d", Dict{{"module.w", w}, {"version", 2}}},
                                           {"settings", settings}});
  EXPECT_THAT(keys_of(found), ElementsAre("g", "d", "settings"));
  EXPECT_TRUE(same(found.as<Dict>().at("g"), model));
  EXPECT_TRUE(same(found.as<Dict>().at("d"), Dict{{"w", w}, {"version", 2}}));
  EXPECT_TRUE(same(found.as<Dict>().at("settings"), settings));
}

TEST(Unwrap, KeepsAnOptimizerInStep) {
  const Dict moments{{"step", 3}, {"exp_avg", unread()}};
  const auto by_name = [&](const std::string& prefix, const std::string& unstepped) {
    return Dict{
        {"optimizer",
         Dict{{"state", Dict{{prefix + "fc.weight", moments}}},
              {"param_groups", List{Dict{{"name", "module.x"},
                                         {"params", List{prefix + "fc.weight", unstepped}}}}}}}};
  };
  EXPECT_TRUE(
      same(after("unwrap", by_name("module._orig_mod.", "module._orig_mod.b")), by_name("", "b")));
  EXPECT_TRUE(same(after("unwrap", by_name("module.", "head")), by_name("module.", "head")));

  const auto by_position = [&](const std::string& name) {
    return Dict{{"state", Dict{{0, moments}}},
                {"param_groups", List{Dict{{"params", List{0}}, {"param_names", List{name}}}}}};
  };
  EXPECT_TRUE(same(after("unwrap", by_position("module.w")), by_position("w")));
}

TEST(Cast, KeepsTiesAndSparesOtherNames) {
  const Value tied = unread();
  const Value found =
      after("cast: {match: '*.weight', to: torch.bfloat16}",
            Dict{{"a.weight", tied}, {"b.weight", tied}, {"ema", tied}, {"weight", 1}});
  const Dict& dict = found.as<Dict>();
  EXPECT_EQ(dict.at("a.weight").as<StoredTensor>().dtype(), DType::bfloat16);
  EXPECT_TRUE(same(dict.at("b.weight"), dict.at("a.weight")));
  EXPECT_TRUE(same(dict.at("ema"), tied));
  EXPECT_TRUE(same(dict.at("weight"), 1));
  EXPECT_EQ(
      apply_error("rules: [cast: {match: q, to: float32}]", Dict{{"q", unread({2}, DType::bits8)}}),
      R"(p.yaml:1 (cast): "q" is bits8, which cannot be cast to float32)");
}

}  // namespace
}  // namespace shardwright::test
