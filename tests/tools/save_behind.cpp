// Saves asynchronously in a program that starts MPI itself, and then leaves without waiting.
// Usage: save_behind FOLDER single|multiple finalize|return
#include <cstdio>

#include <shardwright/mpi.h>
#include <shardwright/shardwright.h>

namespace sw = shardwright;

int main(int argc, char** argv) try {
  if (argc != 4) return 64;
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr,
                  argv[2] == std::string("single") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE,
                  &granted);
  const sw::Group group = sw::Group::world();
  const auto rows = sw::ShardedTensor::zeros(
      {1000, 100}, sw::DType::int32, {sw::Mesh::line(group.size()), {sw::Shard{0}}}, group.rank());
  const sw::Tensor replica = sw::Tensor::zeros({50}, sw::DType::int32);
  const auto fill = [&](int value) {
    for (const sw::Tensor& tensor : {rows.local(), replica})
      std::ranges::fill(tensor.values<int>(), value);
  };
  sw::Checkpointer checkpoints(argv[1], {.group = group});
  for (int step = 1; step <= 3; ++step) {
    fill(step);
    const sw::PendingSave pending =
        checkpoints.async_save(step, {{"rows", rows}, {"replica", replica}});
    fill(-1);
    // The program's own traffic goes on meanwhile.
    do {
      MPI_Barrier(MPI_COMM_WORLD);
    } while (step == 1 && !pending.done());
  }
  if (argv[3] == std::string("finalize")) MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
