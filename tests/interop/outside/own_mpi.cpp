// Starts and stops MPI itself, and lets each half of the ranks keep a checkpoint of its own.
#include <algorithm>
#include <cstdio>

#include <shardwright/mpi.h>
#include <shardwright/shardwright.h>

namespace sw = shardwright;

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  // Waits through the library's calls, and must catch none of their messages.
  int own_message = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&own_message, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &request);

  const sw::Group group = sw::mpi_group(half);  // Outlives MPI.
  const sw::Sharding rows(sw::Mesh::line(group.size()), {sw::Shard{0}});
  const auto shard = sw::ShardedTensor::empty({2}, sw::DType::int32, rows, group.rank());
  std::ranges::fill(shard.local().values<int>(), rank);
  const std::string path = "half-" + std::to_string(rank % 2);
  sw::save({{"ranks", shard}}, path, {.group = group});
  const sw::Tensor whole = sw::Tensor::zeros({2}, sw::DType::int32);
  sw::Dict state{{"ranks", whole}};
  sw::load(state, path, {.group = group});

  const int message = 100 + rank;
  MPI_Send(&message, 1, MPI_INT, group.rank(), 0, half);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  std::printf("rank %d loaded %d %d and received %d\n", rank, whole.values<int>()[0],
              whole.values<int>()[1], own_message);
  MPI_Comm_free(&half);
  return MPI_Finalize();
}
