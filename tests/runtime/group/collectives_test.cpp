#include "runtime/group/collectives.h"

#include <future>
#include <map>

#include <gmock/gmock.h>

#include "runtime/group/communicator.h"
#include "runtime/group/tcp/socket_channel.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using ::testing::ElementsAreArray;
using ::testing::HasSubstr;
using ::testing::StrEq;
using ::testing::ThrowsMessage;

// Runs `body` on a thread for each rank. The ranks talk over the loopback interface.
void on_ranks(int size, const std::function<void(Communicator&)>& body) {
  std::vector<std::unique_ptr<SocketChannel>> channels;
  std::vector<SocketAddress> addresses;
  for (int rank = 0; rank < size; ++rank) {
    const auto& channel = channels.emplace_back(SocketChannel::listen(/*is_local=*/true));
    addresses.push_back({"127.0.0.1", channel->port(), channel->secret()});
  }
  std::vector<std::unique_ptr<Communicator>> groups;
  for (int rank = 0; rank < size; ++rank) {
    channels[rank]->join(rank, addresses, nullptr);
    groups.push_back(
        std::make_unique<Communicator>(size > 1 ? std::move(channels[rank]) : nullptr));
  }
  std::vector<std::future<void>> threads;
  for (const auto& group : groups)
    threads.push_back(std::async(std::launch::async, body, std::ref(*group)));
  for (std::future<void>& thread : threads) thread.get();
}

class CollectivesOn : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, CollectivesOn, ::testing::Values(1, 4));

TEST_P(CollectivesOn, ReduceMergesInTheOrderOfRanksAndFinishesOnTheRoot) {
  on_ranks(GetParam(), [](Communicator& group) {
    const auto own = [&] { return std::to_string(group.rank()); };
    const auto append = [](std::string& into, std::string&& later) { into += later; };
    const std::string all = std::string("0123").substr(0, group.size());
    EXPECT_EQ(group.reduce("testing", own, append), all);
    EXPECT_EQ(
        group.reduce("testing", own, append,
                     [&](const std::string& merged) { return std::pair(group.rank(), merged); }),
        std::pair(0, all));
    EXPECT_TRUE(group.any("testing", group.rank() == group.size() - 1));
    EXPECT_FALSE(group.any("testing", false));
  });
}

TEST_P(CollectivesOn, TheRootRunsAloneAfterAllRanks) {
  std::atomic<int> calls = 0;
  on_ranks(GetParam(), [&](Communicator& group) {
    EXPECT_EQ(group.together(
                  "testing", [&] { ++calls; }, [&] { return calls.load(); }),
              group.size());
    group.on_root("testing", [&] { calls += 100 + group.rank(); });
    EXPECT_EQ(calls, group.size() + 100);
  });
}

TEST_P(CollectivesOn, ValuesReachTheRanksThatTheyAreFor) {
  on_ranks(GetParam(), [](Communicator& group) {
    std::vector<Shape> of_ranks, outgoing, incoming;
    for (int other = 0; other < group.size(); ++other) {
      of_ranks.emplace_back(other, 7);
      outgoing.push_back({group.rank(), other});
      incoming.push_back({other, group.rank()});
    }
    const auto own = [&] { return of_ranks[group.rank()]; };
    EXPECT_THAT(group.all_gather("testing", own), ElementsAreArray(of_ranks));
    EXPECT_EQ(group.gather("testing", own, [](const auto& all) { return all.back(); }),
              of_ranks.back());
    const auto reverse = [](const auto& all) { return std::vector(all.rbegin(), all.rend()); };
    EXPECT_EQ(group.scatter("testing", own, reverse), of_ranks[group.size() - 1 - group.rank()]);
    EXPECT_THAT(group.all_to_all("testing", outgoing), ElementsAreArray(incoming));
  });
}

TEST(Collectives, AgreeNamesTheFirstRankThatDiffers) {
  on_ranks(4, [](Communicator& group) {
    const auto equal = [] { return Shape{1, 2}; };
    const auto apart = [&] { return std::max(group.rank(), 1) * 10; };
    const auto answer = [] { return 42; };
    const auto refuse = [](int own, int rank, int other) {
      fail<MismatchError>("{} against {} on rank {}", own, other, rank);
    };
    EXPECT_TRUE(group.agree("testing", equal));
    EXPECT_FALSE(group.agree("testing", apart));
    EXPECT_EQ(group.agree("testing", equal, Collectives::kMayDiffer, answer), 42);
    EXPECT_EQ(group.agree("testing", apart, Collectives::kMayDiffer, answer), 0);
    EXPECT_THAT([&] { group.agree("testing", apart, refuse); },
                ThrowsMessage<MismatchError>(StrEq("10 against 20 on rank 2")));
  });
}

TEST(Collectives, AnErrorReachesEveryRankAndLeavesTheGroupUsable) {
  on_ranks(3, [](Communicator& group) {
    const auto fail_on_last = [&] { return group.rank() == 2 ? throw IoError("no disk") : 1; };
    const auto add = [](int& into, int later) { into += later; };
    EXPECT_THAT([&] { group.reduce("testing", fail_on_last, add); },
                ThrowsMessage<IoError>(StrEq("rank 2: no disk")));
    EXPECT_THAT([&] { group.on_root("testing", [] { throw PolicyError("no rule"); }); },
                ThrowsMessage<PolicyError>(StrEq("no rule")));
    EXPECT_THAT([&] { group.any(group.rank() == 1 ? "saving" : "loading", true); },
                ThrowsMessage<UsageError>(HasSubstr("rank 0 is loading, but rank 1 is saving")));
    EXPECT_EQ(group.reduce(
                  "testing", [] { return 1; }, add),
              3);
  });
}

struct NeverEncoded {
  void encode(BinaryWriter&) const { ADD_FAILURE(); }
  static NeverEncoded decode(BinaryReader&) { return ADD_FAILURE(), NeverEncoded(); }
};

TEST(Collectives, AGroupOfOneEncodesNothing) {
  Communicator alone;
  const auto own = [] { return NeverEncoded(); };
  EXPECT_TRUE(alone.agree("testing", own));
  alone.reduce("testing", own, [](NeverEncoded&, NeverEncoded&&) { ADD_FAILURE(); });
  alone.scatter("testing", own, [](auto&& all) { return all; });
  EXPECT_EQ(alone.all_to_all("testing", alone.all_gather("testing", own)).size(), 1U);
}

}  // namespace
}  // namespace shardwright
