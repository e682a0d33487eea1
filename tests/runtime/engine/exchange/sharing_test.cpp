// The arithmetic of an exchange, at sizes that no test could start under mpirun.
#include <gmock/gmock.h>

#include <map>
#include <random>
#include <set>

#include "runtime/engine/exchange/schedule.h"
#include "runtime/engine/exchange/stripe_readers.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"
#include "tests/support/scratch.h"

namespace shardwright {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Each element's source offset and target address.
void list_elements(const Piece& piece,
                   std::multiset<std::pair<std::int64_t, const std::byte*>>& elements) {
  static const std::vector<std::byte> source(1 << 16);
  for_each_index(
      piece.axes, source.data() + piece.offset, piece.target,
      [&](const std::byte* from, std::byte* to) { elements.emplace(from - source.data(), to); });
}

TEST(Stripes, HoldEachElementOnceAndInTheStripeOfItsFirstByte) {
  std::mt19937 random(3);
  std::vector<std::byte> target(1 << 16);
  for (int trial = 0; trial < 300; ++trial) {
    Piece piece{.source = Source{},
                .offset = static_cast<std::int64_t>(random() % 100),
                .target = target.data(),
                .conversion = Conversion(DType::int32)};
    std::int64_t target_stride = 4;
    for (std::size_t d = random() % 4; d > 0; --d) {
      const auto extent = static_cast<std::int64_t>(1 + random() % 7);
      piece.axes.push_back({extent, static_cast<std::int64_t>(4 * (random() % 40)), target_stride});
      target_stride *= extent;
    }
    const std::int64_t stripe = 16 << random() % 5;
    const auto base = static_cast<std::int64_t>(random() % 50);

    std::multiset<std::pair<std::int64_t, const std::byte*>> expected;
    std::multiset<std::pair<std::int64_t, const std::byte*>> found;
    list_elements(piece, expected);
    cut_into_stripes(piece, base, stripe, [&](std::int64_t number, const Piece& cut) {
      EXPECT_EQ((base + cut.offset) / stripe, number);
      EXPECT_EQ((base + cut.offset + source_span(cut.axes, 0)) / stripe, number);
      EXPECT_LE(element_count(cut.axes) * 4, stripe);
      list_elements(cut, found);
    });
    ASSERT_EQ(found, expected) << "trial " << trial;
  }
}

TEST(StripeReaders, SixtyFourReplicasReadEqualSharesAndAgreeOnThem) {
  const std::vector<StripeRequest> requests(
      64, {{{"a", true, {{0, 100}}}, {"b", true, {{5, 33}}}}, 1000});
  const std::vector<StripeReaders> made = assign_stripes(requests);
  const StripeReaders& first = made[0];
  const StripeReaders& last = made[63];
  std::vector<int> loads(64);
  for (const auto& [file, begin, end] : {std::tuple(0, 0, 100), std::tuple(1, 5, 33)}) {
    for (int stripe = begin; stripe < end; ++stripe) {
      EXPECT_EQ(first.reader(file, stripe), last.reader(file, stripe));
      ++loads[first.reader(file, stripe)];
    }
  }
  EXPECT_THAT(loads, ::testing::Each(2));
}

TEST(StripeReaders, AStripeStaysWithARankThatWantsItIfOneSeesTheFile) {
  std::vector<StripeRequest> requests(3);
  requests[0].files = {{"a", true, {{0, 4}}}};
  requests[1].files = {{"other", true, {{0, 1}}}, {"a", false, {{3, 8}}}};
  requests[2].files = {{"a", true, {}}};
  const std::vector<StripeReaders> made = assign_stripes(requests);
  std::multiset<int> readers_for_blind;
  for (int stripe = 0; stripe < 4; ++stripe) EXPECT_EQ(made[0].reader(0, stripe), 0);
  for (int stripe = 3; stripe < 8; ++stripe) readers_for_blind.insert(made[1].reader(1, stripe));
  EXPECT_THAT(readers_for_blind, ElementsAre(0, 0, 0, 2, 2));
  EXPECT_EQ(made[1].reader(0, 0), 1);
}

TEST(StripeReaders, AFileThatNobodySeesIsNamed) {
  const std::vector<StripeRequest> requests(2, {{{"run/gone", false, {{0, 1}}}}, 0});
  EXPECT_THAT(test::error_of<IoError>([&] { assign_stripes(requests); }), HasSubstr("run/gone"));
}

constexpr std::int64_t kStripe = 1024;
constexpr std::int64_t kBuffer = 4 * kStripe;

TEST(Schedule, ReplicasShareOneMessageForEachStripe) {
  std::vector<ScheduledOrder> scheduled;
  for (int peer = 0; peer < 1000; ++peer) {
    for (std::size_t stripe = 0; stripe < 8; ++stripe) {
      scheduled.push_back(
          {peer,
           stripe,
           {"a", static_cast<std::int64_t>(stripe), false, kStripe, std::to_string(stripe)}});
    }
  }
  EXPECT_THAT(schedule_orders(scheduled, 7, 1000, kStripe, kBuffer), ElementsAre(kBuffer, 0));
  int packed = 0;
  for (const ScheduledOrder& one : scheduled) {
    EXPECT_EQ(one.round, one.number / 4);
    packed += one.peer != 7 && !one.is_repeat ? 1 : 0;
  }
  EXPECT_EQ(packed, 8);
}

TEST(Schedule, DifferentMessagesOfARoundNeverOverlapOrLeaveTheBuffer) {
  std::mt19937 random(5);
  std::vector<ScheduledOrder> scheduled;
  for (std::size_t number = 0; number < 2000; ++number) {
    const auto kind = static_cast<std::int64_t>(random() % 12);
    const auto stripe = static_cast<std::int64_t>(random() % 40);
    scheduled.push_back(
        {static_cast<int>(1 + random() % 30),
         number,
         {"a", stripe, kind % 3 == 0, 1 + kind * 300, std::to_string(100 * stripe + kind)}});
  }
  const Sizes sizes = schedule_orders(scheduled, 0, 31, kStripe, kBuffer);
  EXPECT_LE(std::max(sizes[0], sizes[1]), kBuffer);
  std::map<std::tuple<std::size_t, bool, std::int64_t>, std::string> owners;
  for (const ScheduledOrder& one : scheduled) {
    ASSERT_LE(one.offset + one.order.size, sizes[one.order.by_nccl ? 1 : 0]);
    for (std::int64_t at = 0; at < one.order.size; at += 256) {
      const auto owner =
          owners.try_emplace({one.round, one.order.by_nccl, one.offset + at}, one.order.items);
      ASSERT_EQ(owner.first->second, one.order.items);
      ASSERT_EQ(owner.second, !one.is_repeat);
    }
  }
}

}  // namespace
}  // namespace shardwright
