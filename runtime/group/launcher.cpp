#include "runtime/group/launcher.h"

#include <cstdlib>

#include "runtime/group/communicator.h"
#include "runtime/plugin/plugin.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// Starting MPI takes a while even when every rank is there.
constexpr std::chrono::seconds kMpiStartAllowance(10);

// MPI blocks until all ranks have come, and does not say which is late.
Group open_mpi_group(const int* communicator, std::chrono::milliseconds timeout) {
  StallWatch watch("another rank");
  const StallWatch::Phase watched(watch, "joining the group", timeout + kMpiStartAllowance);
  const auto open = reinterpret_cast<OpenMpiChannel>(
      plugin_symbol("libshardwright_mpi.so", "shardwright_open_mpi_channel"));
  return Group(std::make_shared<Communicator>(std::unique_ptr<Channel>(open(communicator))));
}

long number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : std::strtol(text, nullptr, 10);
}

Group open_world(std::chrono::milliseconds timeout) {
  if (std::getenv("TORCHELASTIC_RUN_ID") != nullptr && number_in("WORLD_SIZE") > 1) {
    fail<UsageError>("torchrun started {} processes, which MPI cannot join up; use mpirun or srun",
                     number_in("WORLD_SIZE"));
  }
  // The innermost launcher first: under mpirun, Slurm's tasks are its daemons.
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const long tasks = number_in(variable);
    if (tasks == 1) return {};
    if (tasks < 1) continue;
    Group group = open_mpi_group(nullptr, timeout);
    if (group.size() < tasks) {
      fail<UsageError>(
          "the launcher started {} tasks ({}), but MPI joined up only {}, so each would do the "
          "whole job; use Open MPI's mpirun, or srun --mpi=pmix",
          tasks, variable, group.size());
    }
    return group;
  }
  return std::getenv("PMIX_RANK") != nullptr ? open_mpi_group(nullptr, timeout) : Group();
}

}  // namespace

Group world_within(std::chrono::milliseconds timeout) {
  // Never destroyed: by then MPI may have been finalised.
  static const Group* const world = new Group(open_world(timeout));
  return *world;
}

Group mpi_group_within(int handle, std::chrono::milliseconds timeout) {
  return open_mpi_group(&handle, timeout);
}

Group Group::world() { return world_within(kDefaultTimeout); }

Group detail::group_from_mpi_handle(int handle) {
  return mpi_group_within(handle, kDefaultTimeout);
}

}  // namespace shardwright
