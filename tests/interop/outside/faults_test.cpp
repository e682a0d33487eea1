// Every way for a test to go wrong on several ranks. test_install.py runs them and reads the log.
#include <unistd.h>

#include <csignal>
#include <stdexcept>

#include <shardwright/mpi.h>
#include <shardwright/testing.h>

namespace {

int rank() { return shardwright::Group::world().rank(); }
void raw_barrier() { MPI_Barrier(MPI_COMM_WORLD); }

TEST(Ends, OneRankFails) { EXPECT_NE(rank(), 2) << "only here"; }
TEST(Ends, AllRanksFail) { FAIL() << "everywhere alike"; }
TEST(Ends, OneRankThrows) {
  if (rank() == 1) throw std::runtime_error("thrown here");
}
TEST(Ends, OneRankSkips) {
  if (rank() == 1) GTEST_SKIP() << "not here";
}
TEST(Ends, Passes) { raw_barrier(); }

class BadSuite : public testing::Test {
 public:
  static void SetUpTestSuite() { ASSERT_NE(rank(), 1) << "no suite here"; }
};
TEST_F(BadSuite, First) { raw_barrier(); }
TEST_F(BadSuite, Second) { raw_barrier(); }

TEST(Slow, AsksForMoreTime) {
  shardwright::set_test_deadline(std::chrono::seconds(60));
  sleep(3);
}

TEST(Hangs, OneRankAssertsOut) {
  ASSERT_NE(rank(), 1) << "left early";
  raw_barrier();
}
TEST(Hangs, OneRankThrows) {
  if (rank() == 0) throw std::runtime_error("left early");
  shardwright::Group::world().barrier();
}
TEST(Hangs, OneRankSkips) {
  if (rank() == 1) GTEST_SKIP() << "left early";
  raw_barrier();
}
TEST(Hangs, OneRankSleeps) {
  if (rank() == 1) sleep(1000);
  raw_barrier();
}
TEST(Hangs, OneRankIsStopped) {
  if (rank() == 2) raise(SIGSTOP);
  raw_barrier();
}
TEST(Hangs, RankZeroIsStopped) {
  if (rank() == 0) raise(SIGSTOP);
  raw_barrier();
}
TEST(Hangs, OneRankIsKilled) {
  if (rank() == 1) raise(SIGKILL);
  raw_barrier();
}

void time_out_on(int silent) {
  const shardwright::Group group = shardwright::mpi_group(MPI_COMM_WORLD);
  group.set_timeout(std::chrono::seconds(1));
  if (rank() == silent) sleep(1000);
  group.barrier();
}
TEST(GroupTimeout, OnRankZero) { time_out_on(0); }
TEST(GroupTimeout, OnRankTwo) { time_out_on(2); }

}  // namespace
