#include "shard/codec.h"

#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <unordered_map>

#include <gtest/gtest.h>

#include <shardwright/error.h>

namespace shardwright {
namespace {

template <class T>
void expect_round_trip(const T& value) {
  EXPECT_TRUE(decode<T>(encode(value)) == value);
}

template <class... T>
void expect_extremes_round_trip() {
  (expect_round_trip(std::numeric_limits<T>::lowest()), ...);
  (expect_round_trip(std::numeric_limits<T>::max()), ...);
}

enum class Colour : std::uint8_t { red, blue = 255 };

struct Nested {
  std::optional<std::string> name;
  Box box;
  std::array<int, 2> pair{};
  std::map<std::string, std::vector<Colour>> colours;
  std::optional<std::optional<bool>> unsure;
  std::pair<int, std::string> labelled;
  double ratio = 1;
  bool operator==(const Nested&) const = default;
};

class WithFields {
 public:
  WithFields() = default;
  WithFields(int sent, int kept) : sent_(sent), kept_(kept) {}
  auto fields() { return std::tie(sent_); }
  bool operator==(const WithFields&) const = default;

 private:
  int sent_ = 0;
  int kept_ = 0;
};

struct OwnEncoding {
  explicit OwnEncoding(char given) : letter(given) {}
  void encode(BinaryWriter& out) const { out.fixed(letter); }
  static OwnEncoding decode(BinaryReader& in) { return OwnEncoding(in.fixed<char>()); }
  char letter;
};

TEST(Codec, KeepsNumbersToTheirExtremes) {
  expect_extremes_round_trip<bool, char, std::int8_t, std::uint8_t, int, std::uint32_t,
                             std::int64_t, std::uint64_t, float, double>();
  expect_round_trip(Colour::blue);
  EXPECT_TRUE(std::signbit(decode<double>(encode(-0.0))));
  EXPECT_TRUE(std::isnan(decode<float>(encode(std::nanf("")))));
}

TEST(Codec, KeepsContainers) {
  expect_round_trip(std::string("a\0b", 3));
  expect_round_trip(std::vector<std::string>{"", "", "x"});
  expect_round_trip(std::vector<int>{});
  expect_round_trip(std::vector<bool>{true, false, true});
  expect_round_trip(std::set<std::int64_t>{-1, 7});
  expect_round_trip(std::unordered_map<std::string, Shape>{{"a", {2, 3}}, {"b", {}}});
  expect_round_trip(std::tuple(1, std::string("two"), 3.0));
}

TEST(Codec, KeepsEveryMemberOfAnAggregate) {
  expect_round_trip(Nested{});
  expect_round_trip(Nested{"n",
                           Box{{1, 2}, {3, 4}},
                           {5, -6},
                           {{"c", {Colour::red, Colour::blue}}},
                           std::optional<bool>(),
                           {7, "seven"},
                           0.5});
}

TEST(Codec, LetsATypeChooseWhatTravels) {
  EXPECT_TRUE(decode<WithFields>(encode(WithFields(1, 2))) == WithFields(1, 0));
  EXPECT_EQ(encode(OwnEncoding('q')), "q");
  EXPECT_EQ(decode<std::vector<OwnEncoding>>(encode(std::vector{OwnEncoding('q')})).at(0).letter,
            'q');
}

TEST(Codec, RefusesWhatIsNotExactlyOneValue) {
  const std::string whole = encode(Nested{.name = "name", .box = {{1}, {2}}});
  for (std::size_t size = 0; size < whole.size(); ++size)
    EXPECT_THROW(decode<Nested>(whole.substr(0, size)), FormatError) << size;
  EXPECT_THROW(decode<Nested>(whole + 'x'), FormatError);
  EXPECT_THROW(decode<std::uint8_t>(encode(256U)), FormatError);
  EXPECT_THROW(decode<bool>(encode(2U)), FormatError);
  EXPECT_THROW(decode<std::vector<int>>(encode(std::uint64_t{1} << 60)), FormatError);
}

}  // namespace
}  // namespace shardwright
