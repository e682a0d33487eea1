#include "shard/repetitive_list.h"

#include <gmock/gmock.h>

#include "shard/codec.h"
#include "tests/support/dice.h"

namespace shardwright {
namespace {

TEST(RepetitiveList, GivesBackAnyList) {
  test::Dice dice(5);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::string> items;
    for (int steps = dice.between(0, 8); steps > 0; --steps) {
      items.emplace_back(dice.between(0, 3), 'a');
      const std::size_t distance = dice.between(1, static_cast<int>(items.size()));
      for (int left = dice.between(0, 9); left > 0; --left)
        items.push_back(std::string(items[items.size() - distance]));
    }
    ASSERT_EQ(decode<RepetitiveList>(encode(RepetitiveList::of(items))).expand(), items);
  }
}

TEST(RepetitiveList, APatternTakesAFewBytesHoweverOftenItRepeats) {
  std::vector<std::string> items(100'000, "usual");
  for (std::size_t i = 7; i < items.size(); i += 8) items[i] = "other";
  EXPECT_LT(encode(RepetitiveList::of(items)).size(), 40U);
}

}  // namespace
}  // namespace shardwright
