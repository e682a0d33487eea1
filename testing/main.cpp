// testing/ is the kit for GoogleTest programs on several ranks. It may use all of the runtime.
// Start here: every rank runs each test, rank_listener.h reports its progress, and referee.h ends
// the run, naming the rank, if the ranks drift apart or one hangs.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include <shardwright/error.h>
#include <shardwright/mpi.h>
#include <shardwright/testing.h>

#include "runtime/group/communicator.h"
#include "testing/rank_listener.h"

namespace shardwright {
namespace kit {
namespace {

constexpr double kDefaultSeconds = 120;
constexpr double kMostSeconds = 1e7;

Watchdog* running_watchdog = nullptr;

double allowed_seconds() {
  const char* text = std::getenv("SHARDWRIGHT_TEST_DEADLINE");
  if (text == nullptr) return kDefaultSeconds;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (end == text || *end != '\0' || !(seconds >= 0 && seconds <= kMostSeconds)) {
    throw UsageError("SHARDWRIGHT_TEST_DEADLINE must be a number of seconds, or 0 for none");
  }
  return seconds;
}

// Left alone, each rank would take its own from the clock.
void share_shuffle_seed() {
  int seed = GTEST_FLAG_GET(random_seed);
  if (seed == 0) seed = static_cast<int>(1 + std::random_device()() % 99999);
  MPI_Bcast(&seed, 1, MPI_INT, 0, MPI_COMM_WORLD);
  GTEST_FLAG_SET(random_seed, seed);
}

int run_tests(Channel& channel, double seconds) {
  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  std::unique_ptr<::testing::TestEventListener> printer(
      listeners.Release(listeners.default_result_printer()));
  if (channel.rank() != 0) {
    if (GTEST_FLAG_GET(list_tests)) return EXIT_SUCCESS;
    printer = std::make_unique<::testing::EmptyTestEventListener>();
    delete listeners.Release(listeners.default_xml_generator());
  }
  Watchdog watchdog(channel,
                    std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(seconds)));
  running_watchdog = &watchdog;
  // Last, so that it hears of a test's end first, and the other listeners see all ranks' result.
  listeners.Append(new RankListener(watchdog, std::move(printer)));
  const int status = RUN_ALL_TESTS();
  running_watchdog = nullptr;
  return status;
}

int run_under_mpi(int argc, char** argv) {
  const double seconds = allowed_seconds();
  // No watchdog can talk while MPI starts and stops, so an alarm stands in.
  const auto alarm_seconds =
      static_cast<unsigned>(seconds == 0 ? 0 : std::max(seconds, kDefaultSeconds));
  alarm(alarm_seconds);
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  if (granted < MPI_THREAD_MULTIPLE) throw UsageError("the test kit needs MPI_THREAD_MULTIPLE");
  ::testing::InitGoogleTest(&argc, argv);
  // A launcher makes the output look like a terminal, even where it goes to a log.
  if (GTEST_FLAG_GET(color) == "auto") GTEST_FLAG_SET(color, "no");
  share_shuffle_seed();
  Group::world();  // The first call is collective; after it, tests may make it on one rank.
  const Group own_group = mpi_group(MPI_COMM_WORLD);
  alarm(0);

  const int status = run_tests(own_group.communicator().channel(), seconds);
  std::fflush(nullptr);
  alarm(alarm_seconds);
  MPI_Finalize();
  return status;
}

}  // namespace
}  // namespace kit

void set_test_deadline(std::chrono::milliseconds from_now) {
  if (kit::running_watchdog == nullptr) throw UsageError("no test is running");
  kit::running_watchdog->set_deadline(
      std::min<std::chrono::milliseconds>(from_now, std::chrono::days(365)));
}

}  // namespace shardwright

int main(int argc, char** argv) {
  try {
    return shardwright::kit::run_under_mpi(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardwright: error: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
