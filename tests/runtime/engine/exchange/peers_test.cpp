// Whole loads whose bytes pass between simulated ranks, in many rounds.
#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <numeric>
#include <set>
#include <thread>

#include "runtime/engine/exchange/choose_readers.h"
#include "runtime/jobs/load/load.h"
#include "shard/fail.h"
#include "tests/simulation/simulated_ranks.h"
#include "tests/support/dice.h"
#include "tests/support/scratch.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using namespace std::chrono_literals;
using ::testing::Each;
using ::testing::StartsWith;

// Teams of ranks take the rows of a matrix, and the ranks of a team the columns of those rows. So a
// rank's only peers are its team.
class Exchange : public ::testing::Test {
 protected:
  static constexpr std::int64_t kRows = 3072;
  static constexpr std::int64_t kColumns = 768;
  static constexpr std::int64_t kBytes = kRows * kColumns * 4;

  Exchange() {
    const Tensor matrix = Tensor::empty({kRows, kColumns}, DType::int32);
    std::iota(matrix.values<std::int32_t>().begin(), matrix.values<std::int32_t>().end(), 0);
    save({{"w", matrix}}, path_, {.sync = false});
  }

  LoadReport load_part(const Group& group, int teams, Store& files) const {
    const Sharding sharding(Mesh({teams, group.size() / teams}), {Shard{0}, Shard{1}});
    const auto part = ShardedTensor::zeros({kRows, kColumns}, DType::int32, sharding, group.rank());
    Dict target{{"w", part}};
    LoadReport report = load_target(files, {&target}, path_,
                                    {.group = group, .memory = 1 << 20, .read = ReadMode::shared});
    const auto& [box, local] = part.local_shards()[0];
    const std::int32_t* found = local.values<std::int32_t>().data();
    for (std::int64_t row = box.offset[0]; row < box.offset[0] + box.shape[0]; ++row) {
      const std::int64_t first = row * kColumns + box.offset[1];
      if (found[0] != first || found[box.shape[1] - 1] != first + box.shape[1] - 1)
        fail<Error>("row {} is wrong", row);
      found += box.shape[1];
    }
    return report;
  }

 private:
  Scratch scratch_;
  std::string path_ = scratch_.path("checkpoint");
};

TEST_F(Exchange, OneTeamFinishesWhileAnotherIsHeldUp) {
  std::array<WatchedFiles, 4> files;
  const auto first_team_is_done = [&] {
    return files[0].bytes_fetched + files[1].bytes_fetched >= kBytes / 2;
  };
  std::atomic<bool> has_waited_in_vain = false;
  files[3].on_access = [&](const WatchedFiles::Access& access) {
    if (!access.fetches() || files[3].bytes_fetched < kBytes / 16) return;
    for (int left = 2000; !first_team_is_done() && !has_waited_in_vain; --left) {
      std::this_thread::sleep_for(5ms);
      if (left == 0) has_waited_in_vain = true;
    }
  };
  const SimulationResult result =
      simulate({4}, [&](const Group& group) { load_part(group, 2, files[group.rank()]); });
  EXPECT_THAT(result.errors, Each(""));
  EXPECT_GT(files[3].bytes_fetched, kBytes / 8);
  EXPECT_FALSE(has_waited_in_vain);
}

TEST_F(Exchange, AFailedReadInAnyRoundEndsItOnAllRanksAndLeavesTheGroupUsable) {
  constexpr int kRanks = 8;
  const SimulationResult result = simulate({kRanks, 2}, [&](const Group& group) {
    group.set_timeout(20s);
    Dice dice(3);
    for (int trial = 0; trial < 2 * kRanks; ++trial) {
      const int culprit = trial % kRanks;
      const int good_bytes = dice.between(1, kBytes / kRanks * 3 / 4);
      WatchedFiles files;
      files.on_access = [&](const WatchedFiles::Access& access) {
        if (group.rank() == culprit && access.fetches() &&
            access.path.find("shard-") != access.path.npos &&
            files.bytes_fetched + access.size > good_bytes)
          throw IoError("bad sector");
      };
      const int teams = dice.one_of({1, 2, 4});
      EXPECT_THAT(error_of<IoError>([&] { load_part(group, teams, files); }),
                  StartsWith(fmt::format("rank {}: bad sector", culprit)));
    }
    load_part(group, 2, posix_store());
  });
  EXPECT_EQ(result.ending, "");
  EXPECT_THAT(result.errors, Each(""));
}

TEST_F(Exchange, ARankThatFallsSilentInItIsNamed) {
  ::testing::internal::CaptureStderr();
  const auto ending_for = [&](int culprit) {
    WatchedFiles of_culprit;
    const auto before_sending = [&](int rank) {
      if (rank == culprit && of_culprit.bytes_fetched > kBytes / 16) fall_silent();
    };
    return simulate({.ranks = 8, .fan_out = 2, .before_sending = before_sending},
                    [&](const Group& group) {
                      group.set_timeout(2s);
                      load_part(group, 2, group.rank() == culprit ? of_culprit : posix_store());
                    })
        .ending;
  };
  std::map<int, std::future<std::string>> endings;
  for (const int culprit : {0, 1, 5, 7})
    endings[culprit] = std::async(std::launch::async, ending_for, culprit);
  for (auto& [culprit, ending] : endings) {
    EXPECT_EQ(ending.get(),
              fmt::format("rank {} showed no progress for 2 s while exchanging; ending the job",
                          culprit));
  }
  ::testing::internal::GetCapturedStderr();
}

TEST_F(Exchange, TheReportListsTheRanksOfAGroupOfOrdinarySizeAndElseNone) {
  for (const int ranks : {64, 96}) {
    const SimulationResult result =
        simulate({.ranks = ranks, .takes_turns = true}, [&](const Group& group) {
          const LoadReport report = load_part(group, ranks / 2, posix_store());
          EXPECT_EQ(report.own.bytes_needed, kBytes / ranks);
          EXPECT_EQ(report.total.bytes_needed, kBytes);
          EXPECT_LT(report.total.bytes_read, kBytes / 4 * 5);
          EXPECT_EQ(report.total.bytes_sent, report.total.bytes_received);
          EXPECT_GE(report.total.seconds, report.own.seconds);
          ASSERT_EQ(std::ssize(report.ranks), ranks == 64 ? 64 : 0);
          if (report.ranks.empty()) return;
          EXPECT_EQ(report.ranks[group.rank()].bytes_read, report.own.bytes_read);
        });
    EXPECT_THAT(result.errors, Each(""));
  }
}

TEST(SharedReads, InALargeGroupAllThatWantAStripeAgreeOnAReaderThatSeesIt) {
  constexpr int kRanks = 70;
  constexpr int kFiles = 5;
  constexpr int kStripes = 12;
  const auto sees = [](int rank, int file) { return (rank + file) % 4 != 0; };
  const auto wants = [](int rank, int file, int stripe) {
    return Dice((rank * kFiles + file) * kStripes + stripe).one_in(5 + 10 * file);
  };
  const auto body = [&](const Group& ranks) {
    Communicator& group = ranks.communicator();
    StripeRequest own;
    for (int file = 0; file < kFiles; ++file) {
      std::vector<std::int64_t> stripes;
      for (int stripe = 0; stripe < kStripes; ++stripe) {
        if (wants(group.rank(), file, stripe)) stripes.push_back(stripe);
      }
      own.files.push_back({std::to_string(file), sees(group.rank(), file), ranges_of(stripes)});
    }
    const StripeReaders readers = choose_readers(group, own);
    std::set<std::array<int, 3>> chosen;
    for (int file = 0; file < kFiles; ++file) {
      for (int stripe = 0; stripe < kStripes; ++stripe) {
        if (!wants(group.rank(), file, stripe)) continue;
        const int reader = readers.reader(file, stripe);
        chosen.insert({file, stripe, reader});
        EXPECT_TRUE(sees(reader, file));
        EXPECT_TRUE(wants(reader, file, stripe) || !sees(group.rank(), file));
      }
    }
    std::set<std::pair<int, int>> stripes;
    for (const auto& [file, stripe, reader] : group.reduce(
             "testing", [&] { return chosen; }, [](auto&all, auto more) { all.merge(more); }))
      EXPECT_TRUE(stripes.emplace(file, stripe).second);

    EXPECT_THAT(
        error_of<IoError>([&] {
          choose_readers(group, {{{"gone", false, {{0, 1}}}}});
        }),
        ::testing::HasSubstr("gone: cannot open: No such file or directory, on any of the 70"));
  };
  EXPECT_THAT(simulate({.ranks = kRanks, .takes_turns = true}, body).errors, Each(""));
}

// The ranks would read 64,000 bytes on their own, which is 1.25 times 128 stripes of 400.
TEST(SharedReads, PayOnceRanksWouldReadAQuarterMoreOnTheirOwn) {
  const SimulationResult result = simulate({16}, [](const Group& group) {
    const std::int64_t first = 5 * group.rank();
    const StripeRequest own{{{"a", true, {{first, first + 25}}}, {"b", true, {{5, 33}}}}, 4000};
    EXPECT_TRUE(sharing_pays(group.communicator(), own, 399));
    EXPECT_FALSE(sharing_pays(group.communicator(), own, 400));
  });
  EXPECT_THAT(result.errors, Each(""));
}

}  // namespace
}  // namespace shardwright::test
