#include "runtime/group/world.h"

#include <algorithm>
#include <mutex>

#include "runtime/group/communicator.h"
#include "runtime/group/launcher/launcher.h"
#include "runtime/group/mpi/mpi_channel.h"
#include "shard/caller.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// Starting MPI takes a while even when every rank is there.
constexpr std::chrono::seconds kMpiStartAllowance(10);

// MPI blocks until all ranks have come, and does not say which is late.
Group join(const MpiLibrary& library, std::optional<int> handle,
           std::chrono::milliseconds timeout) {
  StallWatch watch("another rank");
  const StallWatch::Phase watched(watch, "joining the group", timeout + kMpiStartAllowance);
  return Group(std::make_shared<Communicator>(open_mpi_channel(library, handle)));
}

bool has_started_mpi() try {
  const auto library = MpiLibrary::in_process();
  return library && library->is_started() && !library->is_finalized();
} catch (const Error&) {
  return false;  // Some solvers bring a stand-in for MPI, which is no reason to refuse a lone
                 // process.
}

bool is_alone(const Launch& launch) {
  // MPI may know of a launcher that we do not.
  if (launch.protocol == Launch::Protocol::none) return !has_started_mpi();
  if (!launch.has_several_tasks()) return true;
  return launch.parent == Launch::Parent::terminal && !wish_to_be_alone() && !has_started_mpi();
}

Group join_tasks(const Launch& launch, std::chrono::milliseconds timeout) {
  constexpr std::string_view kUseMpi = "use mpirun or srun";
  if (launch.protocol == Launch::Protocol::by_hand && !has_started_mpi()) {
    fail<UsageError>(
        "WORLD_SIZE says that this is one of {} processes, but they have no group; {}",
        launch.tasks,
        for_caller({kUseMpi, "call torch.distributed.init_process_group() first", kUseMpi}));
  }
  if (launch.protocol == Launch::Protocol::torchrun) {
    fail<UsageError>(
        "torchrun started {} processes, which MPI cannot join up; {}", launch.tasks,
        for_caller({kUseMpi, "under torchrun, call torch.distributed.init_process_group() first",
                    kUseMpi}));
  }
  if (launch.parent == Launch::Parent::mpi_rank && !wish_to_be_alone() && !has_started_mpi()) {
    fail<UsageError>(
        "this process was started by a rank of an MPI job, and cannot join that job too; set "
        "SHARDWRIGHT_ALONE=0 if its parent is only a wrapper");
  }
  const MpiLibrary library = MpiLibrary::suiting(launch);
  library.require_first_start(launch);
  Group group = join(library, std::nullopt, timeout);
  if (const int tasks = std::max(launch.tasks, launch.rank + 1); group.size() < tasks) {
    fail<UsageError>(
        "the launcher started {} tasks, but MPI joined up only {}, so each would do the whole job; "
        "{} ({}) does not work with {}, so use its own mpirun, or another srun --mpi",
        tasks, group.size(), library.version, printable(library.path), launch.name());
  }
  return group;
}

}  // namespace

Group world_within(std::chrono::milliseconds timeout) {
  static std::mutex mutex;
  // Never destroyed: by then MPI may have been finalised.
  static const Group* const alone = new Group;
  static const Group* joined = nullptr;
  if (wish_to_be_alone().value_or(false)) return *alone;
  const std::lock_guard lock(mutex);
  if (joined != nullptr) return *joined;
  const Launch launch = Launch::find();
  if (is_alone(launch)) return *alone;
  try {
    const Group group = join_tasks(launch, timeout);
    joined = group.size() > 1 ? new Group(group) : alone;
  } catch (const UsageError& error) {
    fail<UsageError>("{}. For this process to act by itself, {}", error.what(),
                     for_caller({"pass --alone", "pass group=\"alone\"", "use Group()"}));
  }
  return *joined;
}

Group mpi_group_within(int handle, std::chrono::milliseconds timeout) {
  const auto library = MpiLibrary::in_process();
  if (!library || !library->is_started())
    fail<UsageError>("a group was asked for an MPI communicator, but MPI has not been initialised");
  return join(*library, handle, timeout);
}

Group Group::world() { return world_within(kDefaultTimeout); }

Group detail::group_from_mpi_handle(int handle) {
  return mpi_group_within(handle, kDefaultTimeout);
}

}  // namespace shardwright
