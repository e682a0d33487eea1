// Rounds along trees of every height, on simulated ranks.
#include "runtime/group/tree.h"

#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <future>
#include <numeric>
#include <thread>

#include "runtime/group/communicator.h"
#include "shard/fail.h"
#include "tests/simulation/regular_job.h"
#include "tests/support/dice.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using namespace std::chrono_literals;
using ::testing::Each;
using ::testing::ElementsAre;

// The ranks of a subtree, in the order in which their values are merged.
void list_subtree(const std::function<TreePlace(int)>& place_of, int rank, std::vector<int>& list) {
  list.push_back(rank);
  for (const TreePlace::Child& child : place_of(rank).children) {
    EXPECT_EQ(place_of(child.rank).parent, rank);
    list_subtree(place_of, child.rank, list);
    EXPECT_EQ(std::ssize(list), child.end);
  }
}

TEST(Tree, HasEachRankOnceAndInOrderAndLeavesAHostOnlyFromItsFirstRank) {
  Dice dice(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<int> starts;
    std::vector<int> host_of;
    for (int host = 0, hosts = dice.between(1, 30); host < hosts; ++host) {
      starts.push_back(static_cast<int>(host_of.size()));
      host_of.insert(host_of.end(), dice.between(1, 12), host);
    }
    const auto size = static_cast<int>(host_of.size());
    const int fan_out = dice.between(1, 9);
    const auto place_of = [&](int rank) { return TreePlace::of(rank, size, fan_out, starts); };
    std::vector<int> list;
    list_subtree(place_of, 0, list);
    ASSERT_EQ(std::ssize(list), size);
    for (int rank = 1; rank < size; ++rank) {
      ASSERT_EQ(list[rank], rank);
      ASSERT_LE(std::ssize(place_of(rank).children), 2 * fan_out);
      const int parent = place_of(rank).parent;
      ASSERT_EQ(host_of[parent] != host_of[rank], rank == starts[host_of[rank]]);
      int depth = 0;
      for (int above = rank; above != 0; above = place_of(above).parent) ++depth;
      ASSERT_LE(depth, 2 * tree_height(size, fan_out));
    }
  }
}

TEST(Topology, RanksOfAHostShareItsCores) {
  const auto shares = [](const CoresByRank& host) {
    std::vector<std::tuple<int, int, bool>> found;
    for (const auto& [rank, place] : share_host(host))
      found.emplace_back(place.local_rank, place.threads, place.are_consecutive);
    return found;
  };
  const std::vector<int> all{0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_THAT(shares({{0, all}, {2, all}}),
              ElementsAre(std::tuple(0, 4, false), std::tuple(1, 4, false)));
  EXPECT_THAT(shares({{4, {0, 1, 2}}, {5, {3}}}),
              ElementsAre(std::tuple(0, 3, true), std::tuple(1, 1, true)));
}

constexpr int kTreeRanks = 23;

// Flat and deep trees, on one host, on hosts of several sizes, and on interleaved hosts.
std::vector<Simulation> layouts() {
  const auto uneven = [](int rank) { return static_cast<int>(std::sqrt(rank)); };
  return {{kTreeRanks, kTreeRanks},
          {kTreeRanks, 1},
          {kTreeRanks, 2},
          {kTreeRanks, 2, uneven},
          {kTreeRanks, 8, [](int rank) { return rank / 4; }},
          {kTreeRanks, 3, [](int rank) { return rank % 4; }}};
}

class AlongATree : public ::testing::TestWithParam<int> {
 protected:
  // Once the tree follows the hosts.
  static void run(const std::function<void(Communicator&)>& body) {
    const SimulationResult result = simulate(layouts()[GetParam()], [&](const Group& group) {
      group.set_timeout(20s);
      group.communicator().topology();
      body(group.communicator());
    });
    EXPECT_EQ(result.ending, "");
    EXPECT_THAT(result.errors, Each(""));
  }
};
INSTANTIATE_TEST_SUITE_P(Layouts, AlongATree, ::testing::Range(0, 6));

[[noreturn]] void work_until_stopped(Communicator& group) {
  while (true) {
    group.pulse();
    std::this_thread::sleep_for(1ms);
  }
}

TEST_P(AlongATree, EachRankKnowsItsPlaceOnItsHost) {
  const auto host_of = layouts()[GetParam()].host_of;
  run([&](Communicator& group) {
    std::set<int> hosts;
    int before = 0;
    for (int rank = 0; rank < kTreeRanks; ++rank) {
      hosts.insert(host_of(rank));
      if (rank < group.rank() && host_of(rank) == host_of(group.rank())) ++before;
    }
    EXPECT_EQ(group.topology().hosts, std::ssize(hosts));
    EXPECT_EQ(group.topology().local_rank, before);
    if (const bool is_interleaved = GetParam() == 5; !is_interleaved && before > 0) {
      EXPECT_EQ(host_of(group.tree().parent), host_of(group.rank()));
    }
  });
}

TEST_P(AlongATree, ValuesAreMergedGatheredAndDealtInTheOrderOfRanks) {
  std::vector<int> all(kTreeRanks);
  std::iota(all.begin(), all.end(), 0);
  run([&](Communicator& group) {
    const auto append = [](std::vector<int>& into, const std::vector<int>& later) {
      into.insert(into.end(), later.begin(), later.end());
    };
    const auto own = [&] { return group.rank(); };
    EXPECT_EQ(group.reduce(
                  "testing", [&] { return std::vector{own()}; }, append),
              all);
    EXPECT_EQ(group.all_gather("testing", own), all);
    const auto reverse = [](const auto& got) { return std::vector(got.rbegin(), got.rend()); };
    EXPECT_EQ(group.scatter(
                  "testing", [&] { return own() % 3; }, reverse),
              (kTreeRanks - 1 - own()) % 3);
  });
}

TEST_P(AlongATree, AgreeNamesTheLowestRankThatDiffers) {
  run([](Communicator& group) {
    const auto refuse = [](int own, int rank, int other) {
      fail<Error>("{} against {} on rank {}", own, other, rank);
    };
    for (int lowest = 1; lowest < kTreeRanks; ++lowest) {
      const auto own = [&] { return group.rank() < lowest ? 0 : 1 + (group.rank() - lowest) / 3; };
      EXPECT_EQ(error_of([&] { group.agree("testing", own, refuse); }),
                fmt::format("0 against 1 on rank {}", lowest));
    }
  });
}

TEST_P(AlongATree, ValuesFindTheirPeersAndKeysTheirKeepers) {
  const auto sends = [](int from, int to) { return Dice(from * 100 + to).one_in(5); };
  run([&](Communicator& group) {
    std::map<int, std::string> outgoing;
    std::map<int, std::string> expected;
    for (int peer = 0; peer < kTreeRanks; ++peer) {
      if (sends(group.rank(), peer)) outgoing[peer] = std::string(group.rank() * peer, 'x');
      if (sends(peer, group.rank())) expected[peer] = std::string(group.rank() * peer, 'x');
    }
    for (const auto way : {Collectives::Way::direct, Collectives::Way::relayed})
      EXPECT_EQ(group.send_to_peers("testing", outgoing, way), expected);

    const std::map<std::string, int> own{{"all", 1}, {group.rank() < 3 ? "few" : "most", 1}};
    const auto kept = group.reduce_by_key("testing", own, [](int& sum, int more) { sum += more; });
    std::multimap<std::string, int> found;
    for (const auto& of_rank : group.all_gather("testing", [&] { return kept; }))
      found.insert(of_rank.begin(), of_rank.end());
    using ::testing::Pair;
    EXPECT_THAT(found,
                ElementsAre(Pair("all", kTreeRanks), Pair("few", 3), Pair("most", kTreeRanks - 3)));
  });
}

TEST_P(AlongATree, AnErrorOfAnyRankStopsAllOthersAndReachesThemWithItsCause) {
  run([](Communicator& group) {
    for (int culprit = 0; culprit < kTreeRanks; ++culprit) {
      const auto work = [&] {
        if (group.rank() == culprit) throw IoError("no disk");
        if (!Dice(culprit * 100 + group.rank()).one_in(3)) work_until_stopped(group);
      };
      EXPECT_EQ(error_of<IoError>([&] { group.together("testing", work); }),
                fmt::format("rank {}: no disk", culprit));
    }
  });
}

TEST_P(AlongATree, ManyErrorsAreSummedUp) {
  run([](Communicator& group) {
    const auto error_for = [&](const std::string& cause) {
      return error_of([&] {
        group.together("testing", [&] {
          if (!cause.empty()) throw Error(cause);
        });
      });
    };
    const int rank = group.rank();
    EXPECT_EQ(error_for("full"), "full");
    EXPECT_EQ(error_for(rank % 10 == 0 ? "a"
                        : rank > 11    ? "b"
                                       : ""),
              "ranks 0, 10, 20: a\nranks 12-19, 21-22: b");
    EXPECT_EQ(error_for(std::to_string(rank)),
              "rank 0: 0\nrank 1: 1\nrank 2: 2\nranks 3-22 failed too");
  });
}

TEST_P(AlongATree, AFailedMergeOrAWrongCallOnAnyRankReachesAll) {
  run([](Communicator& group) {
    for (int culprit = 1; culprit < kTreeRanks; ++culprit) {
      const auto merge = [&](int&, int later) {
        if (later == culprit) throw MismatchError("no match");
      };
      const auto own = [&] { return group.rank(); };
      EXPECT_EQ(error_of<MismatchError>([&] { group.reduce("testing", own, merge); }), "no match");
      EXPECT_THAT(
          error_of<UsageError>([&] { group.any(own() == culprit ? "saving" : "loading", true); }),
          ::testing::HasSubstr(fmt::format("rank {} is saving", culprit)));
    }
  });
}

TEST_P(AlongATree, AFailureInAnOuterRoundTakesAllRanksOutOfAnInnerOne) {
  run([](Communicator& group) {
    for (int culprit = 0; culprit < kTreeRanks; ++culprit) {
      const auto outer = [&] {
        if (group.rank() == culprit) throw IoError("no disk");
        error_of([&] { group.together("being inside", [] {}); });
      };
      EXPECT_EQ(error_of<IoError>([&] { group.together("testing", outer); }),
                fmt::format("rank {}: no disk", culprit));
      EXPECT_TRUE(group.any("testing", group.rank() == culprit));
    }
  });
}

TEST_P(AlongATree, AnInterruptOfAnyRankEndsTheCallOfAll) {
  run([](Communicator& group) {
    for (const int culprit : {0, 1, 12, 22}) {
      group.set_interrupt([&] { return group.rank() == culprit; });
      EXPECT_EQ(error_of([&] { group.together("testing", [&] { work_until_stopped(group); }); }),
                fmt::format("rank {}: interrupted", culprit));
    }
  });
}

TEST(Progress, OfAllRanksAddsUpOnTheRoot) {
  std::atomic<bool> has_seen_all = false;
  simulate({kTreeRanks, 3}, [&](const Group& ranks) {
    Communicator& group = ranks.communicator();
    group.progress().set_display([&](const Progress& progress) {
      if (!progress.is_over && progress.done == kTreeRanks) has_seen_all = true;
    });
    std::int64_t count = 0;
    const ProgressBoard::Meter meter(group.progress(), "testing", 1000, [&] { return count; });
    count = 1;
    group.together("testing", [&] {
      for (int left = 2000; left > 0 && !has_seen_all; --left) {
        group.pulse();
        std::this_thread::sleep_for(5ms);
      }
    });
  });
  EXPECT_TRUE(has_seen_all);
}

constexpr auto kShortTimeout = 1s;

void make_calls_of_every_kind(const Group& ranks) {
  ranks.set_timeout(kShortTimeout);
  Communicator& group = ranks.communicator();
  group.topology();
  group.together("testing", [&] { group.any("testing", true); });
  const std::map<int, int> outgoing{{(group.rank() + 5) % kTreeRanks, 1}};
  group.together("testing", [&] { group.send_to_peers("testing", outgoing); });
}

// Each trial takes a few timeouts, so they run side by side.
TEST(ASilentRank, IsNamedWhereverItStandsAndWheneverItFallsSilent) {
  ::testing::internal::CaptureStderr();
  std::vector<std::pair<int, std::future<SimulationResult>>> trials;
  Dice dice(2);
  for (Simulation layout : layouts()) {
    for (const int culprit : {0, 1, dice.between(2, 21), dice.between(2, 21), 22}) {
      const auto sent = std::make_shared<int>(0);
      layout.before_sending = [=](int rank) {
        if (rank == culprit) ++*sent;
      };
      simulate(layout, make_calls_of_every_kind);
      // Heartbeats may have been among them, and need not be next time.
      *sent = dice.between(1, std::max(*sent - 3, 1));
      layout.before_sending = [=](int rank) {
        if (rank == culprit && --*sent == 0) fall_silent();
      };
      trials.emplace_back(culprit, std::async(std::launch::async, simulate, layout,
                                              std::function(make_calls_of_every_kind)));
    }
  }
  for (auto& [culprit, trial] : trials) {
    EXPECT_THAT(trial.get().ending,
                ::testing::StartsWith(fmt::format("rank {} showed no progress for 1 s", culprit)));
  }
  ::testing::internal::GetCapturedStderr();
}

TEST(ASilentRank, IsNamedBesideAnErrorInAnotherBranch) {
  ::testing::internal::CaptureStderr();
  const SimulationResult result = simulate({kTreeRanks, 2}, [](const Group& group) {
    group.set_timeout(kShortTimeout);
    group.communicator().together("testing", [&] {
      if (group.rank() == 22) throw IoError("no disk");
      if (group.rank() == 2) fall_silent();
    });
  });
  ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(result.ending,
            "rank 2 showed no progress for 1 s while testing; ending the job\n"
            "rank 22 had failed before: no disk");
}

// Its parent is then stuck sending, and must not be blamed by those that have gone on.
TEST(ASilentRank, IsNamedIfItDoesNotTakeALongAnswer) {
  ::testing::internal::CaptureStderr();
  std::atomic<bool> is_silent = false;
  const SimulationResult result = simulate({kTreeRanks, 2}, [&](const Group& ranks) {
    ranks.set_timeout(kShortTimeout);
    Communicator& group = ranks.communicator();
    // A leaf first asks this as it waits for the answer.
    if (group.rank() == 22) group.set_interrupt([&]() -> bool { is_silent = true, fall_silent(); });
    group.on_root("answering", [&] {
      while (!is_silent) std::this_thread::sleep_for(1ms);
      return std::string(1 << 20, 'a');
    });
    ranks.barrier();
  });
  ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(result.ending, "rank 22 showed no progress for 1 s while answering; ending the job");
}

// Rank 22, a leaf, waits in a transfer for a rank of another branch, for longer than any deadline.
TEST(ASlowRank, IsWaitedForAsLongAsItMakesProgress) {
  const SimulationResult result = simulate({kTreeRanks, 5}, [](const Group& ranks) {
    ranks.set_timeout(kShortTimeout);
    Communicator& group = ranks.communicator();
    group.together("testing", [&] {
      const auto end = std::chrono::steady_clock::now() + 3.5 * kShortTimeout;
      for (; group.rank() == 2 && std::chrono::steady_clock::now() < end; group.pulse())
        std::this_thread::sleep_for(10ms);
      group.send_to_peers("testing", std::map<int, int>{{22, 1}});
    });
  });
  EXPECT_EQ(result.ending, "");
  EXPECT_THAT(result.errors, Each(""));
}

// From 128 ranks to 512, the logarithm grows by a third at most, also for the loads. With fewer, a
// report would list the ranks.
TEST(Scale, TheBusiestRanksTrafficGrowsNoFasterThanTheLogarithm) {
  const Scratch scratch;
  const JobTraffic few = simulate_regular_job(128, scratch.path("few"));
  const JobTraffic many = simulate_regular_job(512, scratch.path("many"));
  for (const auto call : {&JobTraffic::save, &JobTraffic::load, &JobTraffic::shared_load}) {
    EXPECT_LE((many.*call).messages, (few.*call).messages * 4 / 3);
    // The files' random names decide which ranks keep them, so a load's bytes vary from run to run.
    // Growth with the ranks would make them four times as many.
    EXPECT_LE((many.*call).bytes, (few.*call).bytes * (call == &JobTraffic::save ? 4 : 6) / 3);
  }
  // Its neighbours in the first tree and in that of hosts, and two for each power of two.
  EXPECT_LE(std::max(many.save.peers, many.load.peers), 9 + 17 + 2 * 9);
}

TEST(Scale, RanksThatAreInterleavedOverHostsSaveAndLoadTheRightValues) {
  const Scratch scratch;
  EXPECT_NO_THROW(simulate_regular_job(96, scratch.path("saved"), /*interleaves_hosts=*/true));
}

}  // namespace
}  // namespace shardwright::test
