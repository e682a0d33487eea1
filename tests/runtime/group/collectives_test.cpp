#include "runtime/group/collectives.h"

#include <filesystem>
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

// The ranks talk over the loopback interface.
std::vector<std::unique_ptr<Communicator>> join_ranks(int size) {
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
  return groups;
}

// Runs `body` on a thread for each rank.
void on_ranks(int size, const std::function<void(Communicator&)>& body) {
  const std::vector<std::unique_ptr<Communicator>> groups = join_ranks(size);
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
    std::vector<Shape> of_ranks;
    std::map<int, Shape> outgoing, incoming;
    for (int other = 0; other < group.size(); ++other) {
      of_ranks.emplace_back(other, 7);
      outgoing[other] = {group.rank(), other};
      incoming[other] = {other, group.rank()};
    }
    const auto own = [&] { return of_ranks[group.rank()]; };
    EXPECT_THAT(group.all_gather("testing", own), ElementsAreArray(of_ranks));
    EXPECT_EQ(group.gather("testing", own, [](const auto& all) { return all.back(); }),
              of_ranks.back());
    const auto reverse = [](const auto& all) { return std::vector(all.rbegin(), all.rend()); };
    EXPECT_EQ(group.scatter("testing", own, reverse), of_ranks[group.size() - 1 - group.rank()]);
    EXPECT_EQ(group.send_to_peers("testing", outgoing), incoming);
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

std::size_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

// All ranks are in this process, so it has both ends of each connection.
TEST(Sockets, TheirNumberForEachRankGrowsAsTheLogarithm) {
  constexpr int kRanks = 40;
  const std::size_t before = open_descriptors();
  on_ranks(kRanks, [&](Communicator& group) {
    group.topology();
    const int next = (group.rank() + 1) % kRanks;
    group.send_to_peers("testing", std::map<int, int>{{next, 1}});
    std::array<std::byte, 1> word{std::byte(group.rank())};
    group.transfer("testing", group.channel(), [&] { return group.channel().broadcast(word, 3); });
    EXPECT_EQ(word[0], std::byte{3});
    // A listener, both ends of both directions of an edge of the tree, and both ends of a
    // connection for each power of two.
    EXPECT_LE(group.on_root("testing", open_descriptors) - before, kRanks * (1 + 4 + 2 * 6));
  });
}

TEST(Sockets, ThoseOfAnExchangeBetweenAllAreClosedAfterIt) {
  constexpr int kRanks = 16;
  on_ranks(kRanks, [&](Communicator& group) {
    group.together("testing", [] {});
    const std::size_t before = group.on_root("testing", open_descriptors);
    for (int turn = 0; turn < 3; ++turn) {
      std::map<int, int> values;
      for (int peer = 0; peer < kRanks; ++peer) values[peer] = turn;
      group.together("testing", [&] { EXPECT_EQ(group.send_to_peers("testing", values), values); });
      group.channel().release_peers();
    }
    EXPECT_EQ(group.on_root("testing", open_descriptors), before);
  });
}

TEST(Sockets, AllRanksNameTheOneThatHasLeft) {
  constexpr int kRanks = 24;
  for (const int leaver : {0, 4, 23}) {
    std::vector<std::future<std::string>> errors;
    for (auto& joined : join_ranks(kRanks)) {
      errors.push_back(
          std::async(std::launch::async, [leaver, owned = std::move(joined)]() mutable {
            const std::unique_ptr<Communicator> group = std::move(owned);
            try {
              group->together("testing", [] {});
              if (group->rank() != leaver) group->together("testing", [] {});
            } catch (const Error& error) {
              return std::string(error.what());
            }
            return std::string();
          }));
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank == leaver) continue;
      EXPECT_THAT(errors[rank].get(),
                  ::testing::StartsWith(fmt::format("rank {} on 127.0.0.1 has left", leaver)));
    }
  }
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
  EXPECT_EQ(alone.all_gather("testing", own).size(), 1U);
  EXPECT_EQ(alone.send_to_peers("testing", std::map<int, NeverEncoded>{{0, {}}}).size(), 1U);
}

}  // namespace
}  // namespace shardwright
