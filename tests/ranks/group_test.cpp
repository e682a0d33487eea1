#include <gmock/gmock.h>

#include <shardwright/mpi.h>
#include <shardwright/testing.h>

#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Group, TheWorldIsWhatTheLauncherStarted) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  EXPECT_EQ(Group::world().rank(), rank);
  EXPECT_EQ(Group::world().size(), size);
}

TEST(Group, BroadcastsFromEveryRoot) {
  const Group world = Group::world();
  for (int root = 0; root < world.size(); ++root) {
    const Tensor tensor = Tensor::empty({100'000}, DType::int32);
    std::ranges::fill(tensor.values<int>(), world.rank());
    world.broadcast(tensor, root);
    EXPECT_EQ(std::ranges::count(tensor.values<int>(), root), tensor.numel());
  }
}

template <class T>
void expect_sum(const Group& group) {
  const Tensor tensor = Tensor::empty({5}, dtype_of<T>());
  std::ranges::fill(tensor.values<T>(), group.rank() + 1);
  group.all_reduce(tensor);
  const int sum = group.size() * (group.size() + 1) / 2;
  EXPECT_EQ(std::ranges::count(tensor.values<T>(), sum), 5) << to_string(tensor.dtype());
}

TEST(Group, SumsEveryDtypeThatItTakes) {
  expect_sum<float>(Group::world());
  expect_sum<double>(Group::world());
  expect_sum<std::int32_t>(Group::world());
  expect_sum<std::int64_t>(Group::world());
}

TEST(Group, RanksThatDisagreeAllGetAnErrorAndCanGoOn) {
  const Group world = Group::world();
  const bool odd_one = world.rank() == 1;
  EXPECT_THAT(error_of<UsageError>([&] { world.broadcast(Tensor::zeros({odd_one ? 3 : 4})); }),
              HasSubstr("but rank 1 is broadcasting float32 [3]"));
  EXPECT_THAT(error_of<UsageError>([&] { world.broadcast(Tensor::zeros({4}), odd_one ? 1 : 0); }),
              HasSubstr("with root 1"));
  EXPECT_THAT(error_of<UsageError>([&] {
                const Tensor tensor = Tensor::zeros({2, 2});
                world.all_reduce(odd_one ? tensor.transpose(0, 1) : tensor);
              }),
              HasSubstr("rank 1: summing needs a contiguous tensor"));
  expect_sum<float>(world);
}

TEST(Group, RanksInDifferentCallsAllGetAnErrorAndCanGoOn) {
  const Group world = Group::world();
  for (int odd_one = 0; odd_one < 2; ++odd_one) {
    EXPECT_THAT(error_of<UsageError>([&] {
                  if (world.rank() == odd_one) return world.barrier();
                  world.broadcast(Tensor::zeros({4}));
                }),
                AllOf(HasSubstr("waiting at a barrier"), HasSubstr("broadcasting")));
  }
  expect_sum<float>(world);
}

TEST(Group, WorksOnASplitCommunicatorThatTheCallerHasFreed) {
  const Group world = Group::world();
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank() % 2, world.rank(), &half);
  const Group group = mpi_group(half);
  MPI_Comm_free(&half);
  EXPECT_EQ(group.rank(), world.rank() / 2);
  expect_sum<float>(group);
}

}  // namespace
}  // namespace shardwright::test
