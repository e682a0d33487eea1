#include "runtime/jobs/write/stretches.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shard/binary.h"
#include "shard/crc.h"

namespace shardwright::test {
namespace {

using testing::ElementsAre;

SummedRange letters(std::int64_t begin, std::int64_t end) {
  return {begin, end, crc32_of(bytes_of("abcdefghijklmnopqrstuvwxyz").subspan(begin, end - begin))};
}

TEST(Stretches, JoinTheirNeighboursUpToALength) {
  Stretches stretches;
  for (const SummedRange& one : {letters(5, 8), letters(0, 2), letters(2, 5), letters(8, 11)})
    stretches.add(one, /*longest=*/10);
  EXPECT_THAT(stretches.in_order(), ElementsAre(letters(0, 8), letters(8, 11)));
}

TEST(Stretches, GiveWayToLaterOnes) {
  Stretches stretches;
  for (const SummedRange& one :
       {letters(0, 3), letters(3, 6), letters(6, 9), letters(9, 12), letters(3, 7)})
    stretches.add(one);
  EXPECT_THAT(stretches.in_order(), ElementsAre(letters(0, 3), letters(3, 7), letters(9, 12)));
}

TEST(Stretches, ThatAreKeptAreLeftOut) {
  const std::vector<ByteRange> kept{{0, 2}, {5, 7}, {7, 8}, {12, 20}};
  EXPECT_THAT(ranges_without({1, 13}, kept), ElementsAre(ByteRange{2, 5}, ByteRange{8, 12}));
  EXPECT_THAT(ranges_without({5, 8}, kept), ElementsAre());
  EXPECT_EQ(offset_past(kept, 4), 9);
}

}  // namespace
}  // namespace shardwright::test
