#include <gmock/gmock.h>

#include <limits>
#include <numeric>
#include <random>

#include <shardwright/value.h>

#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/sharding_table.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"
#include "tests/support/scratch.h"

namespace shardwright {
namespace {

using namespace std::string_literals;
using test::error_of;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();

std::string encoded(const Value& root, const std::vector<Value>& tensors = {}) {
  const auto number_of = [&](const Value& tensor) -> std::size_t {
    return std::find(tensors.begin(), tensors.end(), tensor) - tensors.begin();
  };
  BinaryWriter out;
  encode_tree(root, number_of, out);
  return out.take();
}

Value decoded_tree(const std::string& bytes, const std::vector<Value>& tensors = {}) {
  BinaryReader in(bytes, "index.h5");
  return decode_tree(in, tensors);
}

std::string encoded(const std::vector<Sharding>& shardings) {
  ShardingTable table;
  for (const Sharding& sharding : shardings) table.add(sharding);
  BinaryWriter out;
  table.encode(out);
  return out.take();
}

std::vector<Sharding> decoded_shardings(const std::string& bytes) {
  BinaryReader in(bytes, "index.h5");
  return ShardingTable::decode(in);
}

Value tree_of_every_kind(const std::vector<Value>& tensors) {
  Dict model{{"w", tensors.at(1)}, {"tied", tensors.at(1)}, {"b", tensors.at(0)}};
  model.set_kind(Dict::Kind::ordered);
  model.attributes()["_metadata"] = Dict{{"", Dict{{"version", 2}}}};
  return Dict{
      {"model", model},
      {7, List{None{}, true, false, kLeast, ~std::uint64_t{0}, -0.0, std::nan("5")}},
      {Tuple{1, "a"}, Tuple{"naïve\0"s, Bytes{"\xff\0"s}, List{}, Dict{}}},
      {"args", Object{Object::Kind::instance, "argparse", "Namespace", {{"state", Dict{}}}}}};
}

std::vector<Sharding> shardings_of_every_kind() {
  return {Sharding(Mesh::line(4), {Shard{0}}),
          Sharding(Mesh({2, 3}, {9, 7, 5, 0, 1, 30}), {Replicate{}, Shard{-1}}),
          Sharding(Mesh({1}, {5}), {Replicate{}}),
          Sharding({{2, {{0, 4}, {3, 1LL << 40}}}, {0, Box{}}}), Sharding(std::vector<RankBox>{})};
}

/// Every cut is refused. Other damage is refused too, or gives some other value.
void expect_survives_damage(const std::string& bytes,
                            const std::function<void(const std::string&)>& decode) {
  const auto outcome = [&](const std::string& damaged) {
    return error_of<FormatError>([&] { decode(damaged); });
  };
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    ASSERT_THAT(outcome(bytes.substr(0, size)), StartsWith("index.h5: corrupt"));
  }
  std::mt19937 random(4);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string damaged = bytes;
    damaged.replace(random() % bytes.size(), random() % 3, random() % 10,
                    static_cast<char>(random()));
    ASSERT_THAT(outcome(damaged),
                testing::AnyOf(StartsWith("index.h5: corrupt"), "(nothing was thrown)"));
  }
}

TEST(Dict, BehavesLikeAListOfPairsAtEverySize) {
  std::mt19937 random(1);
  Dict dict;
  std::vector<DictItem> expected;
  for (int step = 0; step < 2000; ++step) {
    const auto number = random() % (2 + step / 50);
    const Value key = random() % 2 == 0 ? Value(number) : Value(std::to_string(number));
    const auto item = std::find_if(expected.begin(), expected.end(),
                                   [&](const DictItem& held) { return held.key == key; });
    const bool present = item != expected.end();
    ASSERT_EQ(dict.contains(key), present);
    if (random() % 3 == 0) {
      ASSERT_EQ(dict.erase(key), present);
      if (present) expected.erase(item);
    } else {
      dict[key] = step;
      (present ? *item : expected.emplace_back(DictItem{key, {}})).value = step;
    }
    if (step % 100 == 0) dict = Dict(dict);
    ASSERT_TRUE(std::equal(
        dict.begin(), dict.end(), expected.begin(), expected.end(),
        [](const DictItem& a, const DictItem& b) { return a.key == b.key && a.value == b.value; }));
  }
}

TEST(Dict, ReferencesOutlastGrowth) {
  Dict dict;
  const Value* first = &dict["first"];
  for (int key = 0; key < 1000; ++key) dict[key] = key;
  EXPECT_EQ(dict.find("first"), first);
  EXPECT_EQ(dict.pop(500).as<std::int64_t>(), 500);
  EXPECT_THAT(error_of<UsageError>([&] { dict.at(500); }), HasSubstr("no key 500"));
}

TEST(Value, ACopySharesTensorsAndNothingElse) {
  const Tensor weight = Tensor::zeros({2});
  const Value original = Dict{{"w", weight}, {"steps", List{1, 2}}};
  Value copy = original;
  EXPECT_EQ(copy, original);
  copy.as<Dict>()["steps"].as<List>().push_back(3);
  EXPECT_EQ(repr(original.as<Dict>().at("steps")), "[1, 2]");
  EXPECT_TRUE(copy.as<Dict>()["w"].as<Tensor>().is_same(weight));
  EXPECT_THAT(error_of<UsageError>([&] { copy.as<List>(); }), HasSubstr("dict"));
}

TEST(Value, ComparesByTypeContentAndOrder) {
  EXPECT_EQ(Value(std::nan("")), Value(std::nan("")));
  EXPECT_NE(Value(1), Value(1.0));
  EXPECT_NE(Value(1), Value(true));
  EXPECT_NE(Value("a"), Value(Bytes{"a"}));
  EXPECT_NE(Value(List{1, 2}), Value(Tuple{1, 2}));
  EXPECT_NE(Value(Dict{{"a", 1}, {"b", 2}}), Value(Dict{{"b", 2}, {"a", 1}}));
  EXPECT_NE(Value(Tensor::zeros({1})), Value(Tensor::zeros({1})));
}

TEST(Value, PrintsAsPythonDoes) {
  EXPECT_EQ(repr(List{None{}, true, -3, 2.0, 1e-10, Tuple{Value(1)}, Dict{{0, List{}}}}),
            "[None, True, -3, 2.0, 1e-10, (1,), {0: []}]");
  EXPECT_EQ(repr(~std::uint64_t{0}), "0xffffffffffffffff");
  EXPECT_EQ(repr(BigInt{std::string(8, '\0') + '\xff'}), "-0x10000000000000000");
}

TEST(Tensor, ViewsShareMemoryAndClonesAreDense) {
  const Tensor tensor = Tensor::empty({3, 4}, DType::int32);
  const std::span<std::int32_t> values = tensor.values<std::int32_t>();
  const Tensor view = tensor.slice({{1, 1}, {2, 3}}).transpose(0, 1);
  std::iota(values.begin(), values.end(), 0);
  const Tensor copy = view.clone();
  values[5] = -1;
  const std::span<std::int32_t> copied = copy.values<std::int32_t>();
  EXPECT_THAT(std::vector(copied.begin(), copied.end()), ElementsAre(5, 9, 6, 10, 7, 11));
  EXPECT_THROW(view.values<std::int32_t>(), UsageError);
  EXPECT_THROW(tensor.values<float>(), UsageError);
  EXPECT_THROW(tensor.slice({{2, 0}, {2, 4}}), UsageError);
  EXPECT_THROW(Tensor::from_blob(nullptr, {1}, DType::float32), UsageError);
}

TEST(Tree, NamesArePathsJoinedWithDots) {
  const auto tensor_names = [](const Value& root) {
    std::vector<std::string> names;
    walk(root, [&](const std::string& name, const Value& node) {
      if (is_tensor(node)) names.push_back(name);
      return name != "skipped";
    });
    return names;
  };
  const Tensor t;
  EXPECT_THAT(tensor_names(Dict{{"state", Dict{{0, Dict{{"exp_avg", t}}}}},
                                {"skipped", List{t, t}},
                                {"rng", Tuple{3, t}}}),
              ElementsAre("state.0.exp_avg", "rng.1"));
  EXPECT_THAT(tensor_names(t), ElementsAre("tensor"));
  EXPECT_TRUE(is_under("module.w", "module"));
  EXPECT_FALSE(is_under("modules.w", "module"));
}

TEST(Crc, IsZlibsAndJoins) {
  EXPECT_EQ(crc32_of(bytes_of("123456789")), 0xcbf43926U);
  EXPECT_EQ(crc32_of(bytes_of("6789"), crc32_of(bytes_of("12345"))), 0xcbf43926U);
  EXPECT_EQ(crc32_join(crc32_of(bytes_of("12345")), crc32_of(bytes_of("6789")), 4), 0xcbf43926U);
  EXPECT_EQ(block_crc(1, 2, bytes_of("x")),
            crc32_of(bytes_of("\1\0\0\0\0\0\0\0\2\0\0\0\0\0\0\0x"s)));
}

TEST(TreeCodec, KeepsEveryKindOfValue) {
  const std::vector<Value> tensors{Tensor::zeros({1}), Tensor::zeros({2})};
  const Value tree = tree_of_every_kind(tensors);
  EXPECT_EQ(decoded_tree(encoded(tree, tensors), tensors), tree);
}

// Checkpoints hold these bytes.
TEST(TreeCodec, TheEncodingIsFixed) {
  EXPECT_EQ(encoded(Dict{{"a", Tuple{-65, 1.0, None{}, true}}}),
            "\x0a\0\1\6\1a\x09\4\3\x81\1\5\0\0\0\0\0\0\xf0\x3f\0\2\0"s);
  EXPECT_EQ(encoded(std::vector{Sharding(Mesh({2, 2}), {Replicate{}, Shard{1}})}),
            "\1\1\2\2\2\4\0\2\0\1\2"s);
}

TEST(TreeCodec, RefusesHostileBytes) {
  const auto refusal = [](const std::string& bytes) {
    return error_of<FormatError>([&] { decoded_tree(bytes); });
  };
  std::string lists_in_lists;
  for (int level = 0; level < 100'000; ++level) lists_in_lists += "\x08\1";
  EXPECT_THAT(refusal(lists_in_lists), HasSubstr("nested too deeply"));
  EXPECT_THAT(refusal("\x0a\0\2\2\0\2\0\0"s), HasSubstr("the key True twice"));
  EXPECT_THAT(refusal("\x08\xff\xff\xff\xff\xff\x7f"), HasSubstr("corrupt"));  // A huge list.
  EXPECT_THAT(refusal("\x06\xff\xff\xff\xff\xff\x7f"), HasSubstr("ends too early"));
  EXPECT_THAT(refusal("\x03" + std::string(11, '\xff')), HasSubstr("too long"));
  EXPECT_THAT(refusal("\x0c\0"s), HasSubstr("corrupt"));  // A tensor that is not listed.

  const std::vector<Value> tensors{Tensor(), Tensor()};
  expect_survives_damage(encoded(tree_of_every_kind(tensors), tensors),
                         [&](const std::string& bytes) { decoded_tree(bytes, tensors); });
}

TEST(TreeCodec, WritesNothingThatItCannotRead) {
  Value nested = None{};
  for (int level = 0; level < 200; ++level) nested = Dict{{"k", nested}};
  EXPECT_EQ(decoded_tree(encoded(nested)), nested);
  EXPECT_THROW(encoded(Dict{{"k", nested}}), UsageError);
  EXPECT_THROW(encoded(Value(PerRank(1))), UsageError);
}

TEST(ShardingTable, KeepsEveryKindAndStoresEqualOnesOnce) {
  const std::vector<Sharding> distinct = shardings_of_every_kind();
  std::vector<Sharding> repeated = distinct;
  repeated.emplace_back(Mesh({4}, {0, 1, 2, 3}), std::vector<Placement>{Shard{0}});
  EXPECT_EQ(decoded_shardings(encoded(repeated)), distinct);
}

TEST(ShardingTable, ARegularShardingIsSmallAtAnySize) {
  const std::vector large{Sharding(Mesh({512, 8}), {Shard{0}, Shard{1}})};
  EXPECT_LT(encoded(large).size(), 20U);
  EXPECT_EQ(decoded_shardings(encoded(large)), large);
}

TEST(ShardingTable, RefusesHostileBytes) {
  const auto refusal = [](const std::string& bytes) {
    return error_of<FormatError>([&] { decoded_shardings(bytes); });
  };
  EXPECT_THAT(refusal("\1\1\1\xff\xff\xff\xff\x7f"), HasSubstr("too large"));
  EXPECT_THAT(refusal("\1\1\1\2\2\3\0\0"s), HasSubstr("rank 3"));        // Twice in the mesh.
  EXPECT_THAT(refusal("\1\1\1\2\2\0\1\0"s), HasSubstr("out of range"));  // Ranks 0 and -1.
  expect_survives_damage(encoded(shardings_of_every_kind()), decoded_shardings);
}

}  // namespace
}  // namespace shardwright
