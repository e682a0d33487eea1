#include "runtime/group/launcher/launcher.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <span>

#include "runtime/group/launcher/process.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using Protocol = Launch::Protocol;

// The variables that a launcher gives a task.
struct Variables {
  Protocol protocol;
  const char* sign;  // Set by this launcher alone.
  const char* rank;
  const char* tasks;
  const char* job;  // Tells two jobs apart, if one was started inside the other.
};

constexpr Variables kSlurm{Protocol::slurm, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
                           "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"};
// One launcher may set the variables of several rows. The first of them says the most.
constexpr std::array<Variables, 7> kLaunchers{
    Variables{Protocol::torchrun, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "MASTER_PORT"},
    Variables{Protocol::open_mpi, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
              "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"},
    Variables{Protocol::pmi, "PMI_SIZE", "PMI_RANK", "PMI_SIZE", "PMI_FD"},
    Variables{Protocol::pmi, "PMI_ID", "PMI_ID", "PMI_SIZE", "PMI_PORT"},
    Variables{Protocol::pmix, "PMIX_RANK", "PMIX_RANK", "PMIX_SIZE", "PMIX_NAMESPACE"},
    Variables{Protocol::pmi, "PMI_RANK", "PMI_RANK", "PMI_SIZE", "PMI_FD"},
    kSlurm};
// Jobs set these under any launcher, so they count only where there is no other.
constexpr std::array<Variables, 1> kByHand{
    Variables{Protocol::by_hand, "WORLD_SIZE", "RANK", "WORLD_SIZE", "MASTER_PORT"}};

std::optional<std::string> own_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

int number_in(const char* name) { return std::atoi(own_variable(name).value_or("0").c_str()); }

bool is_set(const Variables& launcher) {
  if (!own_variable(launcher.sign)) return false;
  // srun passes on the variables of the step from whose shell it was called.
  const std::string job = own_variable(launcher.job).value_or("");
  const auto step = own_variable("SLURM_STEP_ID");
  return !job.starts_with("slurm.pmix.") || !step || job.ends_with("." + *step);
}

// How many of the nearest ancestors belong to the same task as this process.
std::size_t depth_in_task(const Variables& launcher, std::span<const OtherProcess> ancestors) {
  const auto outside = std::ranges::find_if(ancestors, [&](const OtherProcess& ancestor) {
    return std::ranges::any_of(
        std::array{launcher.sign, launcher.rank, launcher.job},
        [&](const char* name) { return ancestor.variable(name) != own_variable(name); });
  });
  return outside - ancestors.begin();
}

Launch::Parent kind_of_parent(const OtherProcess& process) {
  using Parent = Launch::Parent;
  // Tracers such as Darshan bring MPI's library into every process, shells too.
  if (process.is_shell())
    return process.is_interactive_shell() ? Parent::terminal : Parent::wrapper;
  if (process.has_library("libmpi")) return Parent::mpi_rank;
  const std::string name = std::filesystem::path(process.program()).filename();
  return name.starts_with("python") ? Parent::python : Parent::wrapper;
}

}  // namespace

Launch Launch::find() {
  Launch launch;
  std::span<const Variables> launchers = kLaunchers;
  if (std::ranges::none_of(launchers, is_set)) {
    if (!own_variable("RANK") || number_in("WORLD_SIZE") < 2) return launch;
    launchers = kByHand;
  }
  const std::vector<OtherProcess> ancestors = OtherProcess::ancestors();
  std::size_t depth = ancestors.size() + 1;
  for (const Variables& launcher : launchers) {
    if (!is_set(launcher)) continue;
    if (const std::size_t own = depth_in_task(launcher, ancestors); own < depth) {
      depth = own;
      launch.protocol = launcher.protocol;
      launch.rank = number_in(launcher.rank);
      launch.tasks = number_in(launcher.tasks);
    }
  }
  launch.is_slurm = !launch.is_for_pytorch() && launch.protocol != Protocol::open_mpi &&
                    is_set(kSlurm) && depth_in_task(kSlurm, ancestors) == depth;
  if (launch.is_slurm) launch.tasks = number_in(kSlurm.tasks);
  if (depth < ancestors.size()) launch.program = ancestors[depth].program();
  for (const OtherProcess& ancestor : std::span(ancestors).first(depth))
    launch.parent = std::max(launch.parent, kind_of_parent(ancestor));
  return launch;
}

std::string Launch::name() const {
  switch (protocol) {
    case Protocol::torchrun:
      return "torchrun";
    case Protocol::by_hand:
      return "the launcher that set WORLD_SIZE";
    case Protocol::slurm:
      return "srun";
    case Protocol::open_mpi:
      return "Open MPI's mpirun";
    case Protocol::pmi:
      return is_slurm ? "srun with PMI" : "MPICH's mpiexec";
    case Protocol::pmix:
      return is_slurm ? "srun --mpi=pmix" : "a launcher with PMIx";
    default:
      return "no launcher";
  }
}

std::optional<bool> wish_to_be_alone() {
  const std::string wish = own_variable("SHARDWRIGHT_ALONE").value_or("");
  if (wish.empty()) return std::nullopt;
  if (wish != "0" && wish != "1")
    fail<UsageError>("SHARDWRIGHT_ALONE must be 1 or 0, not {}", quote(wish));
  return wish == "1";
}

}  // namespace shardwright
