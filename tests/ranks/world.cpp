#include "tests/ranks/world.h"

#include <mpi.h>

#include <array>
#include <climits>
#include <filesystem>

#include "tests/support/scratch.h"

namespace shardwright::test {

std::string shared_path(const std::string& name) {
  std::array<char, PATH_MAX> folder{};
  if (rank() == 0) {
    static const Scratch scratch;
    static int count = 0;
    scratch.path(std::to_string(count++)).copy(folder.data(), folder.size() - 1);
    std::filesystem::create_directory(folder.data());
  }
  MPI_Bcast(folder.data(), folder.size(), MPI_CHAR, 0, MPI_COMM_WORLD);
  return folder.data() + ("/" + name);
}

std::int64_t sum_over_ranks(std::int64_t own) {
  MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  return own;
}

}  // namespace shardwright::test
