#pragma once

// runtime/group/launcher/ finds out which launcher started this process, if any, and starts
// nothing. It may use shard/. Start with Launch, below.

#include <optional>
#include <string>

namespace shardwright {

/// A launcher leaves its variables to every descendant of a task. So they do not tell whether this
/// process is the task, nor which of several launchers is the innermost. Its ancestors do.
struct Launch {
  /// How MPI can find the other tasks.
  enum class Protocol {
    none,      ///< There is no launcher.
    torchrun,  ///< It cannot.
    by_hand,   ///< It cannot: RANK and WORLD_SIZE are set for PyTorch, by whatever means.
    slurm,     ///< It cannot, since srun was given no --mpi.
    open_mpi,  ///< Through the mpirun of the same Open MPI.
    pmi,       ///< Through PMI 1 or 2, as under MPICH's mpiexec or srun --mpi=pmi2.
    pmix,      ///< Through PMIx, as under srun --mpi=pmix.
  };
  /// What stands between the launcher and this process.
  enum class Parent {
    none,
    wrapper,   ///< Only programs such as a shell script or `time`, which every task runs alike.
    python,    ///< A Python program, which is likely to be the task itself.
    mpi_rank,  ///< A program that has loaded MPI, and so has taken the task's place in the job.
    terminal,  ///< A shell at which somebody types, as after srun --pty.
  };

  static Launch find();

  bool has_several_tasks() const { return protocol != Protocol::none && tasks != 1; }
  bool is_for_pytorch() const {
    return protocol == Protocol::torchrun || protocol == Protocol::by_hand;
  }
  /// Such as "srun --mpi=pmix".
  std::string name() const;

  Protocol protocol = Protocol::none;
  Parent parent = Parent::none;
  bool is_slurm = false;
  int rank = 0;
  /// 0 if only MPI can tell.
  int tasks = 1;
  /// The path of the launcher's program on this host; empty if that cannot be seen.
  std::string program;
};

/// What SHARDWRIGHT_ALONE says, if it is set. Throws UsageError unless that is 0 or 1.
std::optional<bool> wish_to_be_alone();

}  // namespace shardwright
