#include <gmock/gmock.h>

#include "tests/runtime/names/catalogs.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

std::string parse_error(std::string_view yaml) {
  return error_of<PolicyError>([&] { Policy::parse(yaml, "p.yaml"); });
}

TEST(PolicyFile, FaultsNameTheLineAndTheCause) {
  struct Case {
    const char* yaml;
    int line;
    const char* cause;
  };
  const std::vector<Case> cases{
      {"select: a\nrulse: []", 2, R"(unknown key "rulse"; did you mean "rules"?)"},
      {"Select: a", 1, R"(did you mean "select"?)"},
      {"zzz: 1", 1, "the choices are select, let, rules,"},
      {"rules:\n- strip-prefix: a", 2, R"(did you mean "strip_prefix"?)"},
      {"rules:\n- unwarp", 2, R"(unknown rule "unwarp"; did you mean "unwrap"?)"},
      {"rules:\n- strip_prefix:a", 2, "put a space after the colon"},
      {"rules:\n- drop: a\n  optinal: true", 3, R"(did you mean "optional"?)"},
      {"rules:\n- rename: {form: a, to: b}", 2, R"(did you mean "from"?)"},
      {"keep: [a]\n\nkeep: [b]", 3, R"("keep" is given twice)"},
      {"rules:\n- drop: a\n  cast: {match: a, to: int8}", 3, "are two rules"},
      {"rules:\n- drop: a\n- optional: true", 3, "names no rule"},
      {"rules:\n- unwrap\n  under: a", 3, "`- unwrap:`"},
      {"rules:\n- unwrap:\n    under: a", 2, "equally indented"},
      {"rules: unwrap", 1, R"("rules" takes a list)"},
      {"- unwrap", 1, "goes under `rules:`"},
      {"hello", 1, "a policy takes a mapping"},
      {"\nselect: [a]", 2, R"("select" takes text, but found a list)"},
      {"select:\nrules: []", 1, "found nothing"},
      {"rules:\n- strip_prefix: a.*", 2, "without wildcards"},
      {"rules:\n- drop", 2, "at least one pattern"},
      {"rules:\n- drop: a\n  optional: maybe", 3, "true or false"},
      {"wrappers: none", 1, "one of auto, exact"},
      {"missing: a.b", 1, "list of patterns"},
      {"shard:\n- {match: a, dim: 1.5}", 2, "is no integer"},
      {"shard:\n- {match: a, dim: 1, replicate: true}", 2, "either"},
      {"shard:\n- {match: a}", 2, "either"},
      {"shard:\n- {dim: 0}", 2, R"(needs the key "match")"},
      {"rules:\n- cast: {match: a, to: bf16}", 2, "bfloat16"},
      {"select: a\n---\nselect: b", 3, "one YAML document"},
      {",", 1, "one YAML document"},
      {"rules:\n- drop: *.bias", 2, "put a pattern in quotes"},
      {"rules:\n- drop: *", 2, "put a pattern in quotes"},
      {"keep: [*norm*]", 1, "put a pattern in quotes"},
      {"rules:\n- rename: {from: a.{n}.b, to: c}", 2, "put patterns in quotes"},
      {"keep: !bias", 1, "for a tag"},
      {"keep: [\u201ca\u201d]", 1, "typographic quotes"},
      {"keep: \"a\nmissing: warn\n", 1, "quote"},
      {"keep: 'a\n", 1, "quote"},
      {"rules:\n\t- unwrap", 2, "tab"},
      {R"(rules: [rename: {regex: "a\.b", to: c}])", 1, "single quotes"},
      {"rules: [rename: {regex: '(a', to: c}]", 1, "missing )"},
      {"rules: [rename: {regex: '(a)', to: $2}]", 1, "uses group 2, but the regex captures 1"},
      {"rules: [rename: {regex: '(a)', to: '${1}'}]", 1, "write $1"},
      {R"(rules: [rename: {regex: '(a)', to: '\g<1>'}])", 1, "one digit"},
      {"rules: [rename: {regex: a, from: a, to: c}]", 1, "either"},
      {"rules:\n- rename:\n    from: a.{n}\n    to: b.{m}", 4, R"({m} that "a.{n}" does not)"},
      {"rules: [rename: {from: 'a.*', to: '*.*'}]", 1, "uses a * that"},
      {"keep: ['{n}.{n}']", 1, "stands twice"},
      {"keep: ['a.{0..3}']", 1, "braces must hold a label"},
      {"keep: ['a.{n']", 1, "braces must hold a label"},
      {"keep: ['**.a']", 1, "not **"},
      {"rules:\n- concat: {from: [a], to: c}", 2, "at least two patterns"},
      {"rules:\n- split: {from: a, to: [b, c], parts: [1]}", 2, "2 patterns, but 1 parts"},
      {"rules:\n- rotary: {match: a, heads: 2 +, to: pairs}", 2, "is no integer"},
      {"rules:\n- stack: {from: 'a.*', to: b}", 2, "needs just one label"},
      {"rules:\n- include: nothing", 2, "neither a file nor one of the shipped"},
      {"shard:\n- {match: a, dim: {tp: 0}}", 2, "with a `mesh`"},
      {"keep: &self [*self]", 1, "inside the value that it refers to"},
  };
  for (const Case& one : cases) {
    EXPECT_THAT(
        parse_error(one.yaml),
        AllOf(StartsWith("p.yaml:" + std::to_string(one.line) + ": "), HasSubstr(one.cause)))
        << one.yaml;
  }
}

TEST(PolicyFile, RefusesBombs) {
  std::string bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n";
  for (int level = 1; level < 12; ++level) {
    bomb += "a" + std::to_string(level) + ": &a" + std::to_string(level) + " [x";
    for (int i = 0; i < 10; ++i) bomb += ", *a" + std::to_string(level - 1);
    bomb += "]\n";
  }
  EXPECT_THAT(parse_error(bomb), HasSubstr("with its aliases written out"));
  EXPECT_THAT(parse_error(std::string(5000, '[')), HasSubstr("nested more than"));
  const std::string huge(2 << 20, '#');
  EXPECT_THAT(parse_error(huge), HasSubstr("at most 1048576 bytes"));
  const Scratch scratch;
  EXPECT_THAT(error_of<PolicyError>([&] { Policy::open(scratch.write("big.yaml", huge)); }),
              HasSubstr("big.yaml: a policy may have at most"));
}

TEST(PolicyFile, ReadsYamlAsPeopleSaveIt) {
  const Scratch scratch;
  for (const char* yaml : {
           "rules:\n  - strip_prefix: a\n  - drop: z\n    optional: true\n",
           "\xef\xbb\xbfrules:\r\n  - strip_prefix: a.\r\n  # note\r\n\r\n",
           "# note\rrules:\r  - strip_prefix: a\r",
           "%YAML 1.2\n---\nrules: [{strip_prefix: 'a'}]  # note\n...\n",
           "---\nrules:\n- strip_prefix: a\nshard:\nkeep:\n---\n",
           R"({"rules": [{"strip_prefix": "a"}]})",
           "rules:\n- unwrap:\n  optional: True\n- strip_prefix: >-\n    a\n",
           "rules:\n- &lax {drop: z, optional: yes}\n- {<<: *lax, drop: y}\n- strip_prefix: a",
           ("keep: &p [z]\nrules:\n- {<<: [{optional: on}, {optional: off}], drop: *p}\n"
            "- strip_prefix: a"),
       }) {
    const Policy policy = Policy::open(scratch.write("p.yaml", yaml));
    EXPECT_THAT(keys_of(policy.rules().apply({flat({"a.w", "b"})}).root), ElementsAre("w", "b"))
        << yaml;
  }
}

TEST(PolicyFile, EmptyOneChangesNothing) {
  const Value root = flat({"module.w"});
  for (const Policy& policy : {Policy(), Policy::parse(""), Policy::parse("# nothing\n")}) {
    const Catalog catalog = policy.rules().apply({root});
    EXPECT_TRUE(catalog.root == root);
    EXPECT_TRUE(catalog.origins.empty());
    EXPECT_TRUE(policy.rules().matches_wrappers());
    EXPECT_FALSE(policy.rules().keeps("w") || policy.rules().may_resize("w"));
    EXPECT_EQ(policy.rules().if_missing("w"), Severity::error);
    EXPECT_EQ(policy.rules().if_unexpected("w"), Severity::error);
  }
}

TEST(PolicyKeys, SayWhatMayDiffer) {
  const Policy policy = Policy::parse(R"(
wrappers: exact
resize: "*.scale_table"
missing: ["head.*", step]
unexpected: warn
keep: ["optimizer.param_groups.*.lr"])");
  const PolicyRules& rules = policy.rules();
  EXPECT_FALSE(rules.matches_wrappers());
  EXPECT_TRUE(rules.may_resize("scale_table"));
  EXPECT_TRUE(rules.may_resize("a.b.scale_table"));
  EXPECT_FALSE(rules.may_resize("upscale_table"));
  EXPECT_TRUE(rules.keeps("optimizer.param_groups.0.lr"));
  EXPECT_FALSE(rules.keeps("optimizer.param_groups.0.lr_decay"));
  EXPECT_EQ(rules.if_missing("head.bias"), Severity::ignore);
  EXPECT_EQ(rules.if_missing("step"), Severity::ignore);
  EXPECT_EQ(rules.if_missing("header.bias"), Severity::error);
  EXPECT_EQ(rules.if_unexpected("x"), Severity::warn);
}

TEST(PolicyKeys, FirstMatchPlacesATensor) {
  const Policy policy = Policy::parse(R"(shard:
  - {match: "*.o_proj.weight", dim: 1}
  - {match: ["*norm*", bias], replicate: true}
  - {match: "*.weight", dim: -1}
  - {match: norm.weight, dim: 0})",
                                      "p.yaml");
  const Surroundings none;
  Numbers numbers = policy.rules().numbers_for(none);
  const auto placement = [&](std::string_view name, const Shape& shape) {
    return policy.rules().shards().sharding(name, shape, 2, numbers).placements().at(0);
  };
  EXPECT_EQ(placement("norm.o_proj.weight", {4, 4, 4}), Placement(Shard{1}));
  EXPECT_EQ(placement("norm.weight", {4}), Placement(Replicate{}));
  EXPECT_EQ(placement("bias", {4}), Placement(Replicate{}));
  EXPECT_EQ(placement("fc.weight", {4, 4, 4}), Placement(Shard{2}));
  EXPECT_EQ(placement("fc.bias", {4, 4}), Placement(Shard{0}));
  EXPECT_EQ(placement("o_proj.weight", {}), Placement(Replicate{}));
  EXPECT_EQ(error_of<PolicyError>([&] { placement("o_proj.weight", {4}); }),
            R"(p.yaml:2 (shard): "o_proj.weight": the shape [4] has no dim 1)");
}

TEST(ShippedPolicies, Unwrap) {
  const Dict wrapped = flat({"module._orig_mod.a.w", "module._orig_mod.b"});
  EXPECT_THAT(keys_of(Policy::open("unwrap").rules().apply({wrapped}).root),
              ElementsAre("a.w", "b"));
}

TEST(ShippedPolicies, WrapDataParallel) {
  const Policy policy = Policy::open("wrap-data-parallel");
  for (const char* name : {"w", "module.w", "_orig_mod.module.module.w"}) {
    EXPECT_THAT(keys_of(policy.rules().apply({flat({name})}).root), ElementsAre("module.w"));
    const Dict snapshot{{"epoch", 3}, {"model", flat({name})}};
    EXPECT_THAT(keys_of(policy.with_select("model").rules().apply({snapshot}).root),
                ElementsAre("module.w"));
  }
}

TEST(ShippedPolicies, RemapExample) {
  const Dict snapshot{
      {"epoch", 3},
      {"state_dict",
       flat({"module.backbone.features.0.weight", "module.backbone.conv.1.bias",
             "module.backbone.features.1.num_batches_tracked", "module.classifier.weight"})}};
  for (const char* name : {"remap-example", "configs/remap-example.yaml"}) {
    const Catalog catalog = Policy::open(name).rules().apply({snapshot});
    EXPECT_THAT(keys_of(catalog.root), ElementsAre("blocks.0.weight", "conv1.bias", "head.weight"));
    EXPECT_EQ(catalog.root.as<Dict>().at("head.weight").as<StoredTensor>().dtype(),
              DType::bfloat16);
    EXPECT_EQ(catalog.origins.at("conv1.bias").stored_name,
              "state_dict.module.backbone.conv.1.bias");
  }
}

TEST(ShippedPolicies, AnUnknownNameListsThem) {
  EXPECT_THAT(
      error_of<PolicyError>([] { Policy::open("unwarp"); }),
      AllOf(HasSubstr(R"("unwarp")"), HasSubstr("stack-experts, unwrap, wrap-data-parallel")));
  EXPECT_THAT(error_of<PolicyError>([] { Policy::open("configs"); }),
              HasSubstr("not a regular file"));
}

}  // namespace
}  // namespace shardwright::test
