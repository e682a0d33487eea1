#include <gmock/gmock.h>

#include "formats/common/pickle/machine.h"
#include "formats/common/pickle/tree_builder.h"
#include "shard/tree.h"
#include "tests/formats/pytorch_bytes.h"
#include "tests/support/scratch.h"

namespace shardwright::test::pytorch {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

struct PlainBuilder final : pickle::TreeBuilder {
  using TreeBuilder::TreeBuilder;
  std::optional<Value> interpret(pickle::Ref, int) override { return std::nullopt; }
};

Value load(const string& bytes) {
  const pickle::Graph graph = pickle::parse(bytes);
  pickle::CopyBudget budget;
  return PlainBuilder(graph, budget).build();
}

string pickle_error(const string& bytes) {
  return error_of<FormatError>([&] { load(bytes); });
}

TEST(Pickle, ReadsWhatOnlyPython2Writes) {
  EXPECT_EQ(repr(load("(I01\nI00\nI-7\nI139625095612960\nL-9223372036854775808L\nt.")),
            "(True, False, -7, 139625095612960, -9223372036854775808)");
  EXPECT_EQ(repr(load("L9223372036854775808L\n.")), "0x8000000000000000");
  EXPECT_EQ(load("U\x02\xc3\xa9."), Value("é"));
  EXPECT_EQ(load("T\x02\0\0\0\xff\xfe."s), Value(Bytes{"\xff\xfe"}));
  EXPECT_EQ(load("S'a\\n\\'\\x41'\n."), Value("a\n'A"));
  EXPECT_EQ(repr(load("(K\x01iold\nStyle\n}b.")), R"(old.Style("args": (1,), "state": {}))");

  const Value ordered = load(pickled(
      call("collections", "OrderedDict", list(list(text("b") + "N") + list(text("a") + "N")))));
  EXPECT_EQ(repr(ordered), R"({"b": None, "a": None})");
  EXPECT_EQ(ordered.as<Dict>().kind(), Dict::Kind::ordered);
}

TEST(Pickle, KeepsAStateDictsMetadataApartFromItsEntries) {
  const Value state = load(pickled(call("collections", "OrderedDict", "") + text("w") + "Ns" +
                                   dict(text("_metadata") + integer(1)) + "b"));
  EXPECT_EQ(repr(state), R"({"w": None})");
  EXPECT_EQ(state.as<Dict>().attributes().at("_metadata"), Value(1));
}

TEST(Pickle, KeepsTheStateThatASetterWouldReceive) {
  const string object =
      call("m", "C", "") + put(0) + call("m", "setter", get(0) + integer(5)) + "0";
  EXPECT_EQ(repr(load(pickled(object))), R"(m.C("state": 5))");
}

TEST(Pickle, ASharedContainerHasItsLaterItemsEverywhere) {
  EXPECT_EQ(repr(load(pickled(tuple("]" + put(0) + get(0) + "K\1a" + "]K\7a" + get(0) + "K\2a")))),
            "([1, 2], [1, 2], [7], [1, 2])");
}

TEST(Pickle, ACycleSaysHowFarUpItLeads) {
  const Value root = load(pickled("]" + put(0) + dict(text("outer") + get(0)) + "a"));
  const auto& cycle = root.as<List>().at(0).as<Dict>().at("outer").as<Object>();
  EXPECT_EQ(cycle.kind, Object::Kind::cycle);
  EXPECT_EQ(cycle.parts.at("up"), Value(2));
}

TEST(Pickle, OrdinarySharingIsCopied) {
  const string row = list(repeat("K\1", 100)) + put(0);
  const Value rows = load(pickled(list(row + repeat(get(0), 999))));
  ASSERT_EQ(rows.as<List>().size(), 1000);
  EXPECT_EQ(rows.as<List>().back().as<List>().size(), 100);
}

TEST(Pickle, RefusesAValueSharedABillionWays) {
  string levels = list(repeat("N", 10)) + put(0);
  for (int level = 1; level < 9; ++level) levels += list(repeat(get(level - 1), 10)) + put(level);
  EXPECT_THAT(pickle_error(pickled(list(levels))), HasSubstr("refers to the same values so often"));
  const string long_text = text(string(1 << 20, 'x')) + put(0);
  EXPECT_THAT(pickle_error(pickled(list(long_text + repeat(get(0), 1000)))), HasSubstr("so often"));
}

TEST(Pickle, RefusesDeepNestingWithoutRecursing) {
  EXPECT_EQ(repr(load(pickled("N" + repeat("\x85", 198)))).size(), 4 + 3 * 198);
  EXPECT_THAT(pickle_error(pickled("N" + repeat("\x85", 1000000))), HasSubstr("nested too deeply"));
  EXPECT_THAT(pickle_error(pickled(global("m", "f") + repeat(")R", 500000))),
              HasSubstr("too deeply"));
}

TEST(Pickle, NamesEachFault) {
  const std::vector<std::pair<string, string>> faults{
      {"", "ends too early"},
      {"\x8e" + packed(~std::uint64_t{0}), "ends too early"},
      {"\x80\x06N.", "protocol 6"},
      {"\xff", "0xff is no opcode"},
      {"NN.", "one value"},
      {"N(\x85", "lacks its operands"},
      {"Nt.", "lacks its mark"},
      {"N" + put(0xffffffff) + ".", "memo index"},
      {"N" + put(3) + get(1), "never made"},
      {")Na.", "wrong kind"},
      {"}(Nu.", "lacks its value"},
      {"N)R.", "plain data is called"},
      {"L" + string(5000, '9') + "\n.", "cannot be parsed"},
      {"\x82\x01.", "extension code"},
      {"NQ.", "outside itself"},
      {dict(text("a") + dict("K\1NK\1N")) + ".", R"(the key 1 twice (at "a"))"},
  };
  for (const auto& fault : faults) EXPECT_THAT(pickle_error(fault.first), HasSubstr(fault.second));
}

}  // namespace
}  // namespace shardwright::test::pytorch
