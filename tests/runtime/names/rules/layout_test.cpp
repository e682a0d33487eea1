#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <shardwright/checkpoint.h>

#include "shard/any_tensor.h"
#include "shard/geometry.h"
#include "tests/runtime/names/catalogs.h"
#include "tests/support/naive_read.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// One letter for each element.
Value letters(std::string_view text, Shape shape) {
  const Tensor tensor = Tensor::empty(std::move(shape), DType::uint8);
  std::ranges::copy(text, reinterpret_cast<char*>(tensor.data()));
  return StoredTensor(make_memory_entry(tensor));
}

std::string letters_of(const Value& tensor) { return naive_read(*entry_of(tensor)); }

std::string layout_error(std::string_view yaml, const Value& root) {
  return error_of<PolicyError>([&] { apply_policy(yaml, root); });
}

Dict named_optimizer(const Dict& moments) {
  Dict state;
  List names;
  for (const auto& [name, moment] : moments) {
    state[name] = Dict{{"step", letters("7", {})}, {"exp_avg", moment}};
    names.push_back(name);
  }
  return {{"state", state}, {"param_groups", List{Dict{{"lr", 0.1}, {"params", names}}}}};
}

const Value& state_in(const Catalog& catalog, const char* parameter, const char* key) {
  return catalog.root.as<Dict>()
      .at("optimizer")
      .as<Dict>()
      .at("state")
      .as<Dict>()
      .at(parameter)
      .as<Dict>()
      .at(key);
}

TEST(LayoutRules, MomentsFollowAFusionAndItsReverse) {
  const Dict model{
      {"q", letters("abcd", {4})}, {"k", letters("ef", {2})}, {"o", letters("x", {1})}};
  const Dict moments{
      {"q", letters("ABCD", {4})}, {"o", letters("X", {1})}, {"k", letters("EF", {2})}};
  const Policy policy = Policy::parse(
      "rules: [{concat: {from: [q, k], to: qk, groups: 2, parts: [2, 1]}, under: model}]");
  const Catalog fused =
      policy.rules().apply({Dict{{"model", model}, {"optimizer", named_optimizer(moments)}}});
  EXPECT_EQ(letters_of(fused.root.as<Dict>().at("model").as<Dict>().at("qk")), "abecdf");
  EXPECT_EQ(letters_of(state_in(fused, "qk", "exp_avg")), "ABECDF");
  EXPECT_THAT(repr(fused.root), HasSubstr(R"("params": ["qk", "o"])"));
  EXPECT_THAT(fused.origins.at("model.qk").other_sources, ElementsAre("model.k"));
  ASSERT_EQ(fused.equalities.size(), 1) << "the two step counts";

  const Catalog again = policy.reversed().rules().apply({fused.root});
  EXPECT_THAT(keys_of(again.root.as<Dict>().at("model")), ElementsAre("q", "k", "o"));
  EXPECT_EQ(letters_of(state_in(again, "k", "exp_avg")), "EF");
  EXPECT_NE(entry_of(state_in(again, "q", "step")), entry_of(state_in(again, "k", "step")));
}

TEST(LayoutRules, MomentsFollowEvenWithoutTheirModel) {
  const Catalog catalog =
      apply_policy("rules: [transpose: '*.w']",
                   Dict{{"optimizer", named_optimizer({{"a.w", letters("abcd", {2, 2})}})}});
  EXPECT_EQ(letters_of(state_in(catalog, "a.w", "exp_avg")), "acbd");
}

TEST(LayoutRules, StateThatCannotFollowIsRefusedOnlyToThoseWhoWantIt) {
  const Value square = letters("abcd", {2, 2});
  const Dict by_position{{"state", Dict{{0, Dict{{"exp_avg", square}}}}},
                         {"param_groups", List{Dict{{"params", List{0}}}}}};
  for (const auto& [optimizer, why] : std::vector<std::pair<Dict, const char*>>{
           {by_position, "keyed by position"},
           {named_optimizer({{"w", letters("ab", {2, 1})}}), "has not its parameter's shape"},
           {{{"w.exp_avg", square}}, "no group says whose"}}) {
    const Catalog catalog =
        apply_policy("rules: [transpose: model.w]",
                     Dict{{"model", Dict{{"w", square}}}, {"optimizer", optimizer}});
    const std::vector<NamedEntry> tensors = stored_tensors(catalog.root);
    EXPECT_EQ(naive_read(*tensors.front().entry), "acbd");
    EXPECT_THAT(tensors.back().entry->defect(),
                AllOf(HasSubstr("p.yaml:1 (transpose)"), HasSubstr(why)));
  }
}

TEST(LayoutRules, BlockScalesFollowOrSayWhyNot) {
  const Dict state{{"q.w", unread({256, 128})},
                   {"q.w_scale_inv", letters("ab", {2, 1})},
                   {"k.w", unread({128, 128})},
                   {"k.w_scale_inv", letters("c", {1, 1})}};
  const Catalog catalog = apply_policy(R"(rules:
  - concat: {from: ["q.*", "k.*"], to: "qk.*"}
  - slice: {match: qk.w, start: 128}
  - transpose: qk.w
  - rename: {from: qk.w, to: v})",
                                       state);
  ASSERT_THAT(keys_of(catalog.root), ElementsAre("v", "v_scale_inv"));
  EXPECT_EQ(form_of(catalog.root.as<Dict>().at("v_scale_inv")), "uint8 [1, 2]");
  EXPECT_EQ(letters_of(catalog.root.as<Dict>().at("v_scale_inv")), "bc");
  for (const char* rule :
       {"slice: {match: q.w, start: 64, stop: 192}", "rotary: {match: q.w, heads: 2, to: pairs}",
        "concat: {from: [q.w, k.w], to: w, groups: 2}"}) {
    EXPECT_THAT(layout_error(std::string("rules:\n- ") + rule, state),
                HasSubstr("block scales cannot follow"))
        << rule;
  }
}

TEST(LayoutRules, WhatDoesNotFitNamesTheLineAndTheTensor) {
  const Dict state{
      {"a", unread({4, 6})}, {"b", unread({3, 5})}, {"e.0", unread()}, {"e.2", unread()}};
  for (const auto& [rule, why] : std::vector<std::pair<const char*, const char*>>{
           {"concat: {from: [a, b], to: c}",
            R"("a": float32 [4, 6] and float32 [3, 5] cannot be joined)"},
           {"concat: {from: [a, z], to: c}", R"("c" has no part that matches "z")"},
           {"concat: {from: [e.0, e.2], to: c, parts: [3, 1]}", "not in the proportions [3, 1]"},
           {"split: {from: b, to: [c, d]}", "cannot be divided"},
           {"split: {from: a, to: [b, c]}", "collide"},
           {"stack: {from: 'e.{n}', to: e}", "the number 1"},
           {"permute: {match: a, dims: [0, 0]}", "named once"},
           {"reshape: {match: a, to: [5, -1]}", "cannot become [5, -1]"},
           {"slice: {match: a, stop: 5}", "does not hold"},
           {"pad: {match: a, to: 3}", "above 3"},
           {"rotary: {match: b, heads: 1, to: halves}", "even size"},
           {"expect: {match: a, shape: [-1, 7]}", "its shape is [4, 6], not [-1, 7]"},
           {"expect: {none: 'e.*'}", "does not handle:\n  e."},
           {"expect: {number: x or 2, is: 1}", "is 2, but the policy is for 1"},
           {"renumber: {match: 'e.{n}', add: -1}", "the number -1"}}) {
    EXPECT_THAT(layout_error(std::string("rules:\n- ") + rule, state),
                AllOf(HasSubstr("p.yaml:2 ("), HasSubstr(why)));
  }
}

TEST(LayoutRules, ARuleWithNoInverseSaysSoWithItsLine) {
  for (const std::string rule :
       {"drop: a", "unwrap:", "slice: {match: a, stop: 1}", "cast: {match: a, to: int8}",
        "rename: {regex: a, to: b}", "rename: {from: 'a.*', to: b}",
        "concat: {from: [a, b], to: c}", "reshape: {match: a, to: [1]}", "pad: {match: a, to: 8}",
        "renumber: {match: '{n}', map: {1: 0, 2: 0}}"}) {
    const std::string yaml = "rules:\n- add_prefix: x\n- " + rule;
    EXPECT_THAT(error_of<PolicyError>([&] { Policy::parse(yaml, "p.yaml").reversed(); }),
                HasSubstr("cannot run backwards: p.yaml:3"));
    const Policy skipping = Policy::parse(yaml + "\n  only: forward").reversed();
    EXPECT_THAT(keys_of(skipping.rules().apply({flat({"x.a"})}).root), ElementsAre("a"));
  }
}

TEST(LayoutRules, RenumberingShiftsOrMapsAllAtOnce) {
  const Dict layers = flat({"l.0.w", "l.1.w", "l.norm.w"});
  EXPECT_THAT(keys_of(apply_policy("rules: [renumber: {match: 'l.{n}.*', add: 1}]", layers).root),
              ElementsAre("l.1.w", "l.2.w", "l.norm.w"));
  EXPECT_THAT(
      keys_of(apply_policy("rules: [renumber: {match: 'l.{n}.*', map: {1: 10}}]", layers).root),
      ElementsAre("l.0.w", "l.10.w", "l.norm.w"));
}

TEST(LayoutRules, RenumberingAppendsOneListToAnotherAndPartsThemAgain) {
  const Policy policy = Policy::parse("rules: [renumber: {match: 'b.{n}', to: 'a.{n}', add: 2}]");
  const Catalog joined = policy.rules().apply({flat({"a.0", "a.1", "b.0", "b.1"})});
  EXPECT_THAT(keys_of(joined.root), ElementsAre("a.0", "a.1", "a.2", "a.3"));
  EXPECT_THAT(keys_of(policy.reversed().rules().apply(joined).root),
              ElementsAre("a.0", "a.1", "b.0", "b.1"));
}

TEST(LayoutRules, ATieForEachNameThatMatches) {
  const Policy policy = Policy::parse("rules: [tie: {from: e, for_each: '*.n', to: '*.e'}]");
  const Catalog tied = policy.rules().apply({flat({"e", "a.n", "b.m", "c.n"})});
  const Dict& dict = tied.root.as<Dict>();
  EXPECT_EQ(dict.size(), 6);
  EXPECT_TRUE(dict.at("a.e") == dict.at("e") && dict.at("c.e") == dict.at("e"));
  EXPECT_THAT(keys_of(policy.reversed().rules().apply(tied).root),
              ElementsAre("e", "a.n", "b.m", "c.n"));
}

TEST(LayoutRules, ATieOrALeftoverPartIsNeverPassedOver) {
  const Scratch scratch;
  Tensor ones = Tensor::zeros({2}, DType::uint8);
  *ones.data() = std::byte{1};
  save({{"a", Tensor::zeros({2}, DType::uint8)}, {"b", ones}}, scratch.path("a.pt"));
  EXPECT_THAT(error_of<MismatchError>([&] {
                read(scratch.path("a.pt"),
                     {.policy = Policy::parse("rules: [tie: {from: a, to: b}]")});
              }),
              HasSubstr(R"("a" and "b" differ)"));
  Dict target{{"first", Tensor::zeros({1}, DType::uint8)}, {"b", ones}};
  EXPECT_THAT(error_of<MismatchError>([&] {
                load(target, scratch.path("a.pt"),
                     {.policy = Policy::parse("rules: [split: {from: a, to: [first, second]}]")});
              }),
              HasSubstr("second"));
}

TEST(PolicyNumbers, ComeFromSetThenLetThenTheFilesBeside) {
  const Scratch scratch;
  scratch.write(
      "config.json",
      "\xef\xbb\xbf{\r\n\"a\": 2, // two\r\n\"text\": {\"b\": 3.0}, \"eps\": 1e-5, \"n\": null}");
  scratch.write("params.json", R"({"a": 9, "limits": [-Infinity, NaN, Infinity], "c": true})");
  scratch.write("inner.yaml", "let: {size: 1}\nrules: [slice: {match: w, stop: size}]");
  const auto size_with = [&](const std::string& let,
                             const std::function<Policy(Policy)>& change = std::identity()) {
    const Policy policy = change(
        Policy::open(scratch.write("p.yaml", let + "\nrules: [{include: inner.yaml, under: m}]")));
    const Catalog catalog{.root = Dict{{"m.w", unread({99})}}, .surroundings = {scratch.path()}};
    return stored_tensors(policy.rules().apply(catalog).root)[0].entry->shape[0];
  };
  EXPECT_EQ(size_with(""), 1);
  EXPECT_EQ(size_with("let: {size: (a + text.b) * 4 / 2 - c}"), 9);
  EXPECT_EQ(size_with("let: {size: n or a, a: a * 10}"), 20);
  EXPECT_EQ(
      size_with("let: {size: a}", [](const Policy& policy) { return policy.with_number("a", 7); }),
      7);
  EXPECT_THAT(error_of<PolicyError>([&] { size_with("let: {size: x or y}"); }),
              AllOf(HasSubstr("inner.yaml:2"), HasSubstr("x, y"), HasSubstr("with_number")));
  EXPECT_THAT(error_of<PolicyError>([&] { size_with("let: {size: eps or 1}"); }),
              AllOf(HasSubstr("p.yaml:1"), HasSubstr("config.json has 1e-05 for it")));
  EXPECT_THAT(error_of<PolicyError>([] { Policy::open("meta-llama").with_number("n_kv_head", 2); }),
              HasSubstr("did you mean \"n_kv_heads\""));
  scratch.write("other.yaml", "let: {size: 2}\nrules: [slice: {match: w, stop: size}]");
  const Policy both =
      Policy::open(scratch.write("p.yaml",
                                 "rules: [{include: inner.yaml, under: a}, {include: other.yaml, "
                                 "under: b}, {include: other.yaml, under: c, let: {size: 3}}]"));
  Shape sizes;
  for (const NamedEntry& tensor :
       stored_tensors(both.rules().apply({flat({"a.w", "b.w", "c.w"})}).root))
    sizes.push_back(tensor.entry->shape[0]);
  EXPECT_THAT(sizes, ElementsAre(1, 2, 3));
  EXPECT_THAT(error_of<PolicyError>([&] { size_with("let: {size: 7 / a}"); }),
              HasSubstr("divides 7 by 2"));
  EXPECT_THAT(error_of<PolicyError>(
                  [&] { Policy::open(scratch.write("loop.yaml", "rules: [include: loop.yaml]")); }),
              HasSubstr("include itself"));
}

TEST(ShardRules, CutFusedTensorsAndMeshes) {
  const Policy policy = Policy::parse(R"(mesh: {dp: -1, tp: 2}
shard:
  - {match: qkv, dim: 0, heads: [4, 2, 2]}
  - {match: gate_up, dim: {dp: 1, tp: 0}, parts: [1, 1]}
  - {match: down, dim: {tp: 1}})");
  const Surroundings none;
  Numbers numbers = policy.rules().numbers_for(none);
  const auto boxes = [&](const char* name, int ranks, int rank) {
    std::string text;
    for (const Box& box :
         policy.rules().shards().sharding(name, {16, 6}, ranks, numbers).boxes({16, 6}, rank))
      text += to_string(box);
    return text;
  };
  EXPECT_EQ(boxes("qkv", 2, 1), "[4:8, 0:6][10:12, 0:6][14:16, 0:6]");
  EXPECT_EQ(boxes("qkv", 4, 1), "[2:4, 0:6][8:10, 0:6][12:14, 0:6]");
  EXPECT_EQ(boxes("gate_up", 6, 3), "[4:8, 2:4][12:16, 2:4]");
  EXPECT_EQ(boxes("down", 4, 3), "[0:16, 3:6]");
  EXPECT_THAT(error_of<PolicyError>([&] { boxes("qkv", 3, 0); }),
              HasSubstr("4 heads cannot be shared out among 3"));
  EXPECT_THAT(error_of<PolicyError>([&] { boxes("down", 3, 0); }),
              HasSubstr("does not fit a world size of 3"));
}

}  // namespace
}  // namespace shardwright::test
